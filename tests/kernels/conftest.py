import os

import pytest

from kernels.runners import PipeRunner, run_directly


@pytest.fixture(scope="session")
def run():
    """Runs a Call in this process, or in the one that NORMONNX_RUN_OPS starts."""
    if not (command := os.environ.get("NORMONNX_RUN_OPS")):
        yield run_directly
        return
    runner = PipeRunner(command)
    with runner.process:
        yield runner
    assert runner.process.returncode == 0
