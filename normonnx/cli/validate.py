"""`normonnx validate`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normonnx.choices import Runtime
from normonnx.cli.common import AsJson, ModelPath, print_json, print_table, say
from normonnx.cli.feeds import Inputs, Seed, ShapeTexts, parse_shapes
from normonnx.errors import ModelError, ValidationError
from normonnx.progress import showing_progress

if TYPE_CHECKING:
    from normonnx.execute.compare import Check
    from normonnx.validation.report import ValidationReport, Verdict

_STYLES = {"passed": None, "failed": "red", "not comparable": "yellow", "cannot run": "red"}
_MOST_ROWS, _MOST_NOTES = 20, 5


def command(
    model: ModelPath,
    against: Annotated[
        Path | None, typer.Option(metavar="ORIGINAL", help="A model that must give the same.")
    ] = None,
    runtime: Annotated[
        list[Runtime] | None, typer.Option(help="May be repeated. The default is ort-cpu.")
    ] = None,
    inputs: Inputs = None,
    shape: ShapeTexts = None,
    seed: Seed = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The largest error, as a share of a tensor's largest value. By default it "
            "follows the type and the conditioning."
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with charts too.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every check.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check each norm and the outputs, and name what is off."""
    from normonnx.api.validate import validate
    from normonnx.execute.compare import Status
    from normonnx.files import Sources, require_writable
    from normonnx.graph.load import files_of

    if html:
        require_writable(html)
        require_writable(html, files_of(model) | files_of(against) | Sources.of(inputs))
    with showing_progress():
        report = validate(
            model,
            against=against,
            runtimes=runtime or [Runtime.ORT_CPU],
            inputs=inputs,
            shapes=parse_shapes(shape),
            seed=seed,
            tolerance=tolerance,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        print_report(report, show_all)
    if html:
        report.save_html(html)
    blamed = ", ".join(each.name for each in report.verdicts if each.status is report.status)
    if report.status is Status.CANNOT_RUN:
        raise ModelError(f"the model cannot run, so it was not validated ({blamed})")
    if report.status is Status.NOT_COMPARABLE:
        raise ValidationError(f"nothing could be compared ({blamed})")
    if not report.passed:
        raise ValidationError(f"validation failed ({blamed})")


def print_report(report: ValidationReport, show_all: bool = False) -> None:
    for index, verdict in enumerate(report.verdicts):
        if index:
            say()
        _print_verdict(verdict, show_all, names_feeds=len(report.inputs) > 1)
    _print_notes([f"warning: {warning}" for warning in report.warnings], show_all, "yellow")


def _print_verdict(verdict: Verdict, show_all: bool, names_feeds: bool) -> None:
    say(f"{verdict.name}: {verdict.status}", f"bold {_STYLES[verdict.status] or 'green'}")
    if verdict.error:
        say(verdict.error)
    if not verdict.checks:
        return
    groups: dict[object, list[Check]] = {}
    is_short = show_all or len(verdict.checks) <= _MOST_ROWS
    seen: Counter[str] = Counter()
    for index, check in enumerate(verdict.checks):
        seen[check.status] += 1
        stands_alone = is_short or (check.status != "passed" and seen[check.status] <= _MOST_NOTES)
        groups.setdefault(index if stands_alone else (check.kind, check.status), []).append(check)
    print_table(
        ("name", "kind", "error", "tolerance", "result"),
        map(_row, groups.values()),
        (_STYLES[checks[0].status] for checks in groups.values()),
    )
    for checks in (verdict.norms, verdict.outputs):
        notable = sorted((c for c in checks if c.status != "passed"), key=lambda c: not c.failed)
        notes = [f"On {c.feeds}, {c}" if names_feeds and c.feeds else str(c) for c in notable]
        _print_notes(notes, show_all)


def _print_notes(notes: list[str], show_all: bool, style: str | None = None) -> None:
    shown = notes if show_all else notes[:_MOST_NOTES]
    for note in shown:
        say(note, style)
    if len(shown) < len(notes):
        say(f"... and {len(notes) - len(shown)} more, which --all lists.", style)


def _row(checks: list[Check]) -> tuple[str, ...]:
    worst = max(checks, key=lambda check: check.error or 0)
    name = worst.name if len(checks) == 1 else f"{worst.name} (the worst of {len(checks)})"
    numbers = ("" if each is None else f"{each:.1e}" for each in (worst.error, worst.tolerance))
    return name, worst.kind, *numbers, worst.status
