"""Prints the times as a Markdown table."""

from __future__ import annotations

import argparse

import torch
from kernels.cases import ONNX_TYPES

from benchmarks.gpu.contest import OURS, THROUGH_ORT, measure
from benchmarks.gpu.workloads import COMPILED, COPY, EAGER, WORKLOADS, Workload
from tests.cuda import gpu

_CONTENDERS = OURS, THROUGH_ORT, COPY, EAGER, COMPILED
_RIVALS = COPY, EAGER, COMPILED


def cells(workload: Workload, times: dict[str, float]) -> list[str]:
    speedups = {name: times[name] / times[OURS] for name in _RIVALS if name in times}
    verdicts = [
        f"{least}× {name}: {'met' if speedups[name] >= least else 'MISSED'}"
        for name, least in workload.targets.items()
        if name in speedups
    ]
    return [
        *(f"{times[name]:.1f}" if name in times else "" for name in _CONTENDERS),
        *(f"{speedups[name]:.2f}×" if name in speedups else "" for name in _RIVALS),
        ", ".join(verdicts),
    ]


def print_row(*texts: str) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.gpu")
    parser.add_argument("--dtypes", nargs="+", choices=ONNX_TYPES, default=["float16", "float32"])
    parser.add_argument("--only", default="", help="workloads whose name holds this text")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    gpu.library()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    headings = "µs per call", "type", *_CONTENDERS, *(f"vs {n}" for n in _RIVALS), "H100 target"
    print_row(*headings)
    print_row(*["---"] * len(headings))
    # ORT cannot be given the default stream.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for dtype in options.dtypes:
            for workload in (w for w in WORKLOADS if options.only in str(w.case)):
                times = measure(workload.case, dtype, not options.no_compile)
                print_row(str(workload.case), dtype, *cells(workload, times))


if __name__ == "__main__":
    main()
