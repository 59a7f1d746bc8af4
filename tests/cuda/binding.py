"""Runs a Call through ONNX Runtime, on tensors at given addresses."""

import numpy as np
import onnxruntime as ort
from kernels.cases import ONNX_TYPES
from kernels.runners import make_model, make_node
from onnx import helper


class Binder:
    def __init__(self, library_path, provider="CPUExecutionProvider", **provider_options):
        self._providers = [(provider, provider_options)]
        self._memory = "cpu" if provider == "CPUExecutionProvider" else "cuda"
        self._sessions = {}
        self._options = ort.SessionOptions()
        self._options.intra_op_num_threads = 1
        self._options.log_severity_level = 4
        self._options.register_custom_ops_library(library_path)

    def open(self, model):
        session = ort.InferenceSession(model.SerializeToString(), self._options, self._providers)
        session.disable_fallback()
        return session

    def bind(self, call, addresses, run_options=None):
        """A function that runs `call`. `addresses` holds those of its inputs, then its outputs."""
        like_y = np.broadcast_to(np.zeros((), call.x.dtype), output_shape(call))
        outputs = dict.fromkeys(("Y", "sum")[: call.output_count], like_y)
        session = self._session(call, outputs)
        binding = session.io_binding()
        for (name, array), address in zip((call.inputs | outputs).items(), addresses, strict=True):
            bind = binding.bind_output if name in outputs else binding.bind_input
            bind(name, self._memory, 0, ONNX_TYPES[array.dtype.name], array.shape, address)
        return lambda: session.run_with_iobinding(binding, run_options)

    def _session(self, call, outputs):
        key = call.op, call.x.dtype, str(call.attributes), len(outputs)
        if key not in self._sessions:
            node = make_node(call, call.inputs, outputs)
            self._sessions[key] = self.open(
                make_model([node], declare(call.inputs), declare(outputs))
            )
        return self._sessions[key]


def output_shape(call):
    return np.broadcast_shapes(call.x.shape, call.inputs.get("residual", call.x).shape)


def declare(arrays):
    """Graph inputs or outputs of these arrays' types, and of any shape."""
    return [
        helper.make_tensor_value_info(name, ONNX_TYPES[array.dtype.name], None)
        for name, array in arrays.items()
    ]
