"""The time and peak memory of a command, as a whole process."""

from __future__ import annotations

import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def cost_of(arguments: Sequence[object], repeats: int = 1) -> Cost:
    """The quickest run of Python with these arguments. Raises CalledProcessError if it fails."""
    # A child's peak starts at its parent's, so a small process stands between the two.
    command = [sys.executable, __file__, *map(str, arguments)]
    lines = [subprocess.check_output(command, stderr=subprocess.PIPE) for _ in range(repeats)]
    return min(Cost(*map(float, line.split())) for line in lines)


if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
    print(
        time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    )
