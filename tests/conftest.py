import sys

import pytest

# First, so that ONNX Runtime's telemetry is off before a test imports it.
from normonnx.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process. Returns its exit status, stdout and stderr."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["normonnx", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
