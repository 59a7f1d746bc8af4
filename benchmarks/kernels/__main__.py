"""Times the workloads, prints tables, and writes JSON and the chart."""

from __future__ import annotations

import json
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from benchmarks.kernels import report, workloads
from benchmarks.kernels.contenders import Contest, keep_freed_memory
from benchmarks.kernels.workloads import Owner
from normonnx.execute.library import instruction_set
from normonnx.execute.timing import time_interleaved


def measure(contest: Contest, seconds: float, compiled: bool) -> report.Result:
    timings = time_interleaved(contest.calls(compiled), seconds)
    return report.Result(str(contest.workload), timings, contest.spellings)


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()}, {instruction_set()}"


def main(
    sets: Annotated[str, typer.Option(help="Sets of workloads.")] = "main,drawn,apart",
    seed: Annotated[int, typer.Option(help="Of the drawn set.")] = 47,
    threads: Annotated[str, typer.Option(help="Thread counts.")] = "1,2",
    seconds: Annotated[float, typer.Option(help="Per contender and workload.")] = 0.2,
    inputs: Annotated[Owner, typer.Option(help="Who allocates them.")] = Owner.NUMPY,
    outputs: Annotated[Owner, typer.Option(help="Who allocates them.")] = Owner.ORT,
    torch_compile: Annotated[bool, typer.Option(help="Add its column to the main set.")] = False,
    output: Annotated[Path, typer.Option(help="For the JSON.")] = Path("build/kernels.json"),
    chart: Annotated[Path | None, typer.Option(help="For a chart of the main set.")] = None,
) -> None:
    chosen, known = sets.split(","), workloads.sets(seed)
    if not set(chosen) <= known.keys() or (chart and "main" not in chosen):
        raise typer.BadParameter(f"choose from {', '.join(known)}; a chart needs main")
    keep_freed_memory()
    console = Console(width=160)
    results: dict[str, dict[int, list[report.Result]]] = {name: {} for name in chosen}
    for name in chosen:
        compiled = torch_compile and name == "main"
        for count in map(int, threads.split(",")):
            found = results[name][count] = [
                measure(Contest(w, count, inputs, outputs), seconds, compiled) for w in known[name]
            ]
            console.print(f"Set: {name}. Threads: {count}. Machine: {machine()}.")
            console.print(report.table(found, with_mean=name != "apart"))
    if averaged := {name: results[name] for name in chosen if name != "apart"}:
        console.print(report.summary(averaged))
    versions = {name: version(name) for name in ("normonnx", "onnxruntime", "openvino", "torch")}
    record = {"machine": machine(), "versions": versions, "results": results}
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(record, indent=1, default=asdict))
    if chart:
        report.draw(results["main"], machine(), chart)


typer.run(main)
