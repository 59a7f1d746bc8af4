"""`normonnx bench`."""

from __future__ import annotations

from typing import Annotated

import typer

from normonnx.cli.common import AsJson, ModelPath, print_json, print_table, say
from normonnx.cli.feeds import Inputs, Seed, ShapeTexts, parse_shapes
from normonnx.progress import showing_progress


def command(
    model: ModelPath,
    inputs: Inputs = None,
    shape: ShapeTexts = None,
    seed: Seed = 0,
    threads: Annotated[
        int, typer.Option(help="Threads for each op. 0 lets ONNX Runtime choose.")
    ] = 0,
    seconds: Annotated[float, typer.Option(help="How long to time each version.")] = 2.0,
    as_json: AsJson = False,
) -> None:
    """Time the model before and after optimizing, and the norms' share."""
    from normonnx.api.bench import bench

    with showing_progress():
        shapes = parse_shapes(shape)
        result = bench(model, inputs, shapes=shapes, seed=seed, threads=threads, seconds=seconds)
    if as_json:
        print_json(result.to_dict())
        return
    rows = (
        (
            each.name,
            f"{each.seconds * 1e3:,.3f} ms",
            f"{each.spread:.1%}",
            each.runs,
            f"{each.speedup:.2f}×",
            f"{each.norm_share:.1%}",
        )
        for each in result.versions
    )
    print_table(("version", "median", "spread", "runs", "speed-up", "time in norms"), rows)
    shown = ", ".join(f"{name} {dims}" for name, dims in result.shapes.items())
    say(f"Inputs: {shown or 'none'}. The spread is the interquartile range.")
