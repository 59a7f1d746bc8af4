"""The command line. Commands import what they need when they run, so that `--help` is quick."""

from __future__ import annotations

import sys

import typer

from normonnx.cli import bench, calibrate, demo, export, info, optimize, validate
from normonnx.cli.common import say
from normonnx.errors import NormOnnxError, ValidationError

CHECK_FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Find, fold, fuse, export and validate normalization layers in ONNX models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("optimize")(optimize.command)
app.command("inspect")(optimize.inspect_command)
app.command("validate")(validate.command)
app.command("export")(export.command)
app.command("calibrate")(calibrate.command)
app.command("bench")(bench.command)
app.command("demo")(demo.command)
app.command("info")(info.command)


def main() -> None:
    try:
        app(prog_name="normonnx")
    except NormOnnxError as error:
        say(f"error: {' '.join(str(error).splitlines())}", stderr=True)
        sys.exit(CHECK_FAILED if isinstance(error, ValidationError) else BAD_INPUT)
