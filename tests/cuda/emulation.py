"""Drives the emulated build of the CUDA kernels, through ONNX Runtime."""

import ctypes
import json
import os
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from onnx import helper

from kernels.c_api import Library, native_call
from kernels.cases import ONNX_TYPES
from kernels.runners import make_model, make_node

LIBRARY = os.environ.get("NORMONNX_EMULATED_LIBRARY")


@dataclass(frozen=True)
class Device:
    multiprocessors: int
    default_shared_bytes: int
    max_shared_bytes: int
    has_clusters: bool


H100 = Device(132, 48 * 1024, 227 * 1024, has_clusters=True)
A100 = Device(108, 48 * 1024, 163 * 1024, has_clusters=False)
T4 = Device(40, 48 * 1024, 64 * 1024, has_clusters=False)
# Reaches every branch of the plan with small tensors.
SMALL = Device(4, 16 * 1024, 40 * 1024, has_clusters=True)


class Settings(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (*asdict(H100), "backwards", "last_clusters", "plans_only", "failing_launch")
    )


class Emulator:
    def __init__(self, path):
        self._controls = ctypes.CDLL(path)
        self._controls.normonnx_emulator_configure.restype = ctypes.c_void_p
        self._controls.normonnx_emulator_last_plan.restype = ctypes.c_char_p
        self._library = Library(path)
        self._sessions = {}
        self._options = ort.SessionOptions()
        self._options.intra_op_num_threads = 1
        self._options.log_severity_level = 4
        self._options.register_custom_ops_library(path)

    def configure(self, device, **settings):
        """Returns the device's stream."""
        native = Settings(**asdict(device), **settings)
        return self._controls.normonnx_emulator_configure(ctypes.byref(native))

    def open(self, model):
        source = model.SerializeToString()
        return ort.InferenceSession(source, self._options, ["CPUExecutionProvider"])

    def run(self, call, outputs=None):
        """Binds the arrays where they lie, so that ASan knows where each one ends."""
        if outputs is None:
            outputs = [np.full_like(call.x, np.nan) for _ in range(call.output_count)]
        named_outputs = dict(zip(("Y", "sum"), outputs, strict=False))
        session = self._session(call, named_outputs)
        binding = session.io_binding()
        for bind, arrays in (binding.bind_input, call.inputs), (binding.bind_output, named_outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, ONNX_TYPES[array.dtype.name], array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
        return outputs

    def plan(self, call, device, addresses=None):
        """The plan alone. `addresses` moves named tensors away from an aligned address."""
        stream = self.configure(device, plans_only=True)
        places = (
            [(addresses or {}).get(name, 4096) for name in names]
            for names in (call.inputs, ("Y", "sum")[: call.output_count])
        )
        native = native_call(call, *places, device="cuda")
        native.stream, native.scratch = stream, 4096
        native.scratch_bytes = self._library.scratch_bytes(native)
        self._library.run(native)
        return self.last_plan()

    def last_plan(self):
        return SimpleNamespace(**json.loads(self._controls.normonnx_emulator_last_plan()))

    def live_scratch_buffers(self):
        return self._controls.normonnx_emulator_live_scratch_buffers()

    def _session(self, call, outputs):
        key = call.op, call.x.dtype, str(call.attributes), len(outputs)
        if key not in self._sessions:
            node = make_node(call, call.inputs, outputs)
            self._sessions[key] = self.open(make_model([node], *map(declare, (call.inputs, outputs))))
        return self._sessions[key]


def declare(arrays):
    """Graph inputs or outputs of these arrays' types, and of any shape."""
    return [
        helper.make_tensor_value_info(name, ONNX_TYPES[array.dtype.name], None)
        for name, array in arrays.items()
    ]
