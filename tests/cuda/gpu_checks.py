"""The tests of `make test-gpu` that need only PyTorch and NumPy, and so use unittest."""

import unittest
from dataclasses import replace

import numpy as np
import torch
from kernels.cases import CASES, DTYPES, EVERY_OP, Case, assert_matches

from . import gpu
from .branches import EVERY_OP_IN_VECTORS, ON_H100, of_every_norm

BRANCHES = [case for case, _, _ in ON_H100.values()]


def setUpModule():
    gpu.library()
    if len(DTYPES) < 3:
        print("Skipped bfloat16: its reference needs ml_dtypes.")


def assert_outputs_match(call, outputs):
    assert_matches(call, [gpu.download(output) for output in outputs])


class Checks(unittest.TestCase):
    def check_each(self, cases, check):
        for case in cases:
            for dtype in DTYPES:
                with self.subTest(case=str(case), dtype=dtype.name):
                    check(case.call(dtype))


class Launchers(Checks):
    def check_values(self, cases):
        self.check_each(cases, lambda call: assert_matches(call, gpu.run_on_gpu(call)))

    def test_every_branch(self):
        self.check_values(BRANCHES)

    def test_every_op_and_shape(self):
        self.check_values(CASES + EVERY_OP_IN_VECTORS)

    def test_every_norm_at_every_size(self):
        for length in (40, 1528, 1529, 40_008, 40_009, 600_008):
            self.check_values(of_every_norm(length))

    def test_misaligned_and_in_place(self):
        def check(call):
            inputs = [
                torch.cat([tensor.view(-1)[:1], tensor.view(-1)])[1:].view(tensor.shape)
                for tensor in gpu.tensors_of(call)[0]
            ]
            assert_outputs_match(call, gpu.Launch(call, inputs, inputs[: call.output_count])())

        self.check_each(BRANCHES, check)

    def test_a_cuda_graph_repeats_the_same_bits(self):
        def check(call):
            launch = gpu.Launch(call, *gpu.tensors_of(call))
            first = [output.clone() for output in launch()]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outputs = launch()
            for _ in range(10):
                for output in outputs:
                    output.fill_(torch.nan)
                graph.replay()
                assert all(map(torch.equal, outputs, first))

        self.check_each(BRANCHES, check)

    def test_offsets_past_32_bits(self):
        if torch.cuda.mem_get_info()[0] < 10 * 2**30:
            self.skipTest("needs 10 GiB of free memory")
        call = Case("LayerNorm", (1, 4096)).call(np.float16)
        (row, *parameters), _ = gpu.tensors_of(call)
        x = row.repeat(2**20 + 9, 1)
        shapes = replace(call, inputs=call.inputs | {"X": np.broadcast_to(call.x, x.shape)})
        gpu.Launch(shapes, [x, *parameters], [x])()
        assert_outputs_match(call, [x[-1:]])


@unittest.skipUnless(gpu.has_ort_on_gpu(), "onnxruntime-gpu is not installed")
class ThroughOrt(Checks):
    def check_values(self, cases, new_binder, runs):
        def check(call):
            inputs, outputs = gpu.tensors_of(call)
            run = new_binder().bind(call, [tensor.data_ptr() for tensor in inputs + outputs])
            for _ in range(runs):
                for output in outputs:
                    output.fill_(torch.nan)
                torch.cuda.synchronize()  # ORT has a stream of its own.
                run()
                assert_outputs_match(call, outputs)

        self.check_each(cases, check)

    def test_every_op_and_branch(self):
        binder = gpu.ort_on_gpu()
        self.check_values(EVERY_OP + BRANCHES, lambda: binder, runs=1)

    def test_with_cuda_graphs(self):
        # A captured graph keeps its addresses, so each call needs a session of its own.
        self.check_values(BRANCHES, lambda: gpu.ort_on_gpu(enable_cuda_graph="1"), runs=3)
