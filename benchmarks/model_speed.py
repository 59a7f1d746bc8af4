"""Times `normonnx.Session` against a stock session on the untouched file, model by model.

Usage: python benchmarks/model_speed.py FOLDER [NAME]...    (models/build.py fills the folder)
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import normonnx
from normonnx.execute.timing import time_interleaved


def options(threads: int) -> ort.SessionOptions:
    result = ort.SessionOptions()
    result.intra_op_num_threads, result.log_severity_level = threads, 3
    return result


def compare(path: Path, threads: int, seconds: float) -> tuple[float, float]:
    feeds = dict(np.load(path.with_suffix(".npz")))
    calls = {
        kind: partial(kind(path, options(threads), ["CPUExecutionProvider"]).run, None, feeds)
        for kind in (ort.InferenceSession, normonnx.Session)
    }
    stock, ours = time_interleaved(calls, seconds, rounds=10).values()
    return stock.median, ours.median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3.0, help="for each session")
    given = parser.parse_args()
    columns = "".join(f" stock, {n} thread{'s' * (n > 1)} | speed-up |" for n in given.threads)
    print(f"| model |{columns}\n|---|{'--:|--:|' * len(given.threads)}")
    for path in sorted(given.folder.glob("*.onnx")):
        if not given.names or path.stem in given.names:
            pairs = [compare(path, threads, given.seconds) for threads in given.threads]
            cells = "".join(f" {a * 1e3:.3g} ms | {a / b:.2f}× |" for a, b in pairs)
            print(f"| {path.stem} |{cells}", flush=True)


if __name__ == "__main__":
    main()
