"""Drives the emulated build of the CUDA kernels, through ONNX Runtime."""

import ctypes
import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
from kernels.c_api import Library, native_call

from .binding import Binder
from .devices import H100

_ALIGNED_ADDRESS = 4096


class Settings(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (*asdict(H100), "backwards", "edge_clusters", "plans_only", "failing_launch")
    )


class Emulator:
    def __init__(self, path):
        self._controls = ctypes.CDLL(path)
        self._controls.normonnx_emulator_configure.restype = ctypes.c_void_p
        self._controls.normonnx_emulator_last_plan.restype = ctypes.c_char_p
        self._library = Library(path)
        self.binder = Binder(path)

    def configure(self, device, **settings):
        """Returns the device's stream."""
        native = Settings(**asdict(device), **settings)
        return self._controls.normonnx_emulator_configure(ctypes.byref(native))

    def run(self, call, device, outputs=None, **settings):
        """Binds the arrays where they lie, so that ASan knows where each one ends."""
        self.configure(device, **settings)
        if outputs is None:
            outputs = call.blank_outputs()
        self.binder.bind(call, [array.ctypes.data for array in (*call.inputs.values(), *outputs)])()
        return outputs

    def plan(self, call, device, **offsets):
        """The plan alone. `offsets` moves named tensors by some bytes from an aligned address."""
        stream = self.configure(device, plans_only=True)
        addresses = (
            [_ALIGNED_ADDRESS + offsets.get(name, 0) for name in names]
            for names in (call.inputs, ("Y", "sum")[: call.output_count])
        )
        native = native_call(call, *addresses, device="cuda")
        native.stream, native.scratch = stream, _ALIGNED_ADDRESS
        native.scratch_bytes = self._library.scratch_bytes(native)
        self._library.run(native)
        return self.last_plan()

    def last_plan(self):
        return SimpleNamespace(**json.loads(self._controls.normonnx_emulator_last_plan()))

    def live_scratch_buffers(self):
        return self._controls.normonnx_emulator_live_scratch_buffers()


def without_data(case, dtype):
    """A Call with the shapes of `case` that takes no memory, to be planned and not run."""
    stand_ins = tuple(range(10, 10 + len(case.shape)))
    sizes = dict(zip(stand_ins, case.shape, strict=True))
    call = replace(case, shape=stand_ins).call(dtype)
    inputs = {
        name: np.broadcast_to(array.flat[0], [sizes.get(n, n) for n in array.shape])
        for name, array in call.inputs.items()
    }
    return replace(call, inputs=inputs)
