"""The results as a table and as a chart."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from benchmarks.kernels.contenders import ORT, OURS, PEERS
from normonnx.execute.timing import Timing


@dataclass(frozen=True)
class Result:
    workload: str
    timings: dict[str, Timing]
    spellings: dict[str, str]

    def speedup(self, *rivals: str) -> float:
        """Over the fastest of `rivals`."""
        return min(self.timings[name].median for name in rivals) / self.timings[OURS].median


def mean_speedup(results: list[Result], *rivals: str) -> float:
    return geometric_mean(result.speedup(*rivals) for result in results)


def table(results: list[Result], with_mean: bool) -> Table:
    names = list(results[0].timings)
    shown = Table("µs per call", box=box.MARKDOWN)
    for heading in (*names, "vs fastest peer", "vs ORT"):
        shown.add_column(heading, justify="right")
    for result in results:
        times = (result.timings[name].median * 1e6 for name in names)
        shown.add_row(
            result.workload,
            *(f"{time:,.{int(time < 100)}f}" for time in times),
            *(f"{result.speedup(*rivals):.2f}×" for rivals in (PEERS, [ORT])),
        )
    if with_mean:
        means = (f"{mean_speedup(results, *rivals):.2f}×" for rivals in (PEERS, [ORT]))
        shown.add_row("geometric mean", *[""] * len(names), *means)
    return shown


def summary(results: dict[str, dict[int, list[Result]]]) -> Table:
    shown = Table("set", box=box.MARKDOWN)
    for heading in ("threads", "vs fastest peer", "vs ORT", "worst shape, vs fastest peer"):
        shown.add_column(heading, justify="right")
    for name, by_threads in results.items():
        for threads, found in by_threads.items():
            worst = min(result.speedup(*PEERS) for result in found)
            ratios = mean_speedup(found, *PEERS), mean_speedup(found, ORT), worst
            shown.add_row(name, str(threads), *(f"{ratio:.2f}×" for ratio in ratios))
    return shown


def draw(results_by_threads: dict[int, list[Result]], machine: str, path: Path) -> None:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(1, len(results_by_threads), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (threads, results) in zip(panels, results_by_threads.items(), strict=True):
        labels, ours = [r.workload for r in results], [r.speedup(*PEERS) for r in results]
        bars = panel.barh(labels, ours, height=0.7, color="#2563a8", label=OURS)
        panel.bar_label(bars, fmt="{:.1f}×", padding=3, fontsize=9)
        panel.axvline(1, color="#c2410c", label=f"fastest of {', '.join(PEERS)}")
        mean = mean_speedup(results, *PEERS)
        panel.set_title(f"{threads} thread{'s' * (threads > 1)}: geometric mean {mean:.1f}×")
        panel.margins(x=0.12, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.set_major_formatter("{x:g}×")
    panels[0].invert_yaxis()
    figure.suptitle(f"Speed relative to the fastest peer on each shape (float32, {machine})")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context({"svg.hashsalt": "kernels", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
