"""Sets `normonnx optimize` beside other optimizers: what each leaves undone, and what it costs.

Usage: python -m benchmarks.tools FOLDER [NAME]...    (models/build.py fills the folder)
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

import normonnx
from benchmarks.process import cost_of
from normonnx.recognize.rules import REDUCTIONS

_ONNXSCRIPT = """import sys, onnx_ir, onnxscript.optimizer
onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(sys.argv[1])), sys.argv[2])"""
# The highest level whose output does not depend on the machine.
_ORT = """import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options)"""
#: Python's arguments for each tool at its defaults, with IN and OUT for the files.
TOOLS = {
    "normonnx": ["-m", "normonnx", "optimize", "IN", "-o", "OUT", "--target", "kernels"],
    "onnxsim": ["-m", "onnxsim", "IN", "OUT"],
    "onnxslim": ["-m", "onnxslim", "IN", "OUT"],
    "onnxscript": ["-c", _ONNXSCRIPT, "IN", "OUT"],
    "ORT": ["-c", _ORT, "IN", "OUT"],
}


def undone(path: Path) -> int:
    """Norms that could be folded, or that take their statistics or their groups by hand."""
    return sum(
        (entry.action == "folded" and entry.kind != "affine")
        or not set(entry.spelling).isdisjoint(REDUCTIONS)
        or (entry.kind == "group" and "Reshape" in entry.spelling)
        for entry in normonnx.inspect(path, "kernels", check=False).entries
        if entry.kind != "near-miss"
    )


def compare(path: Path, repeats: int) -> tuple[list[str], list[str]]:
    counts, costs = [path.stem, str(undone(path))], [path.stem, f"{path.stat().st_size / 1e6:.0f}"]
    for arguments in TOOLS.values():
        with tempfile.TemporaryDirectory() as folder:
            files = {"IN": path, "OUT": Path(folder, "out.onnx")}
            try:
                cost = str(cost_of([files.get(each, each) for each in arguments], repeats))
                count = str(undone(files["OUT"]))
            except (subprocess.CalledProcessError, normonnx.ModelError):
                count = cost = "fails"
        counts.append(count)
        costs.append(cost)
    return counts, costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    paths = [given.folder / f"{name}.onnx" for name in given.names]
    results = [
        compare(path, given.repeats) for path in paths or sorted(given.folder.glob("*.onnx"))
    ]
    for column, rows in zip(("before", "MB"), zip(*results, strict=True), strict=True):
        for row in (["model", column, *TOOLS], ["---", *["--:"] * (len(TOOLS) + 1)], *rows):
            print(f"| {' | '.join(row)} |")
        print()


if __name__ == "__main__":
    main()
