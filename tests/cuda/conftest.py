import pytest

from cuda.emulation import H100, LIBRARY, SMALL, Emulator

# These tests need the build and the sanitizer that `make test-cuda-emulated` sets up.
collect_ignore_glob = [] if LIBRARY else ["test_*.py"]


@pytest.fixture(scope="session")
def emulator():
    return Emulator(LIBRARY)


@pytest.fixture(scope="session", params=[(H100, False), (SMALL, True)], ids=["h100", "small"])
def run(request, emulator):
    device, backwards = request.param

    def run_call(call):
        emulator.configure(device, backwards=backwards)
        return emulator.run(call)

    return run_call
