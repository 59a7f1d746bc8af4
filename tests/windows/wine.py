"""Runs a Windows program under Wine.

Usage: python tests/windows/wine.py PREFIX PROGRAM [ARGUMENTS]
"""

import os
import subprocess
import sys
from pathlib import Path

# Microsoft's own C and C++ runtimes come with Python. Wine's lack functions that ORT calls.
NATIVE = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b"
# Wine would offer to download .NET and a browser engine, and add entries to the desktop's menus.
DISABLED = "mscoree,mshtml,winemenubuilder.exe="


def main(prefix, *command):
    environment = os.environ | {
        "WINEPREFIX": str(Path(prefix).resolve()),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": f"{NATIVE};{DISABLED}",
        "PYTHONPATH": "",
    }
    # Python for Windows does not start when Wine hands it a Unix file as a standard stream.
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], env=environment, **streams) as process:
        process.stdin.close()
        while chunk := process.stdout.read1():
            sys.stdout.write(chunk.decode("cp1252", "replace"))
            sys.stdout.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
