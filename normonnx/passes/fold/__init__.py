"""Folding BatchNorm and other constant affine maps into the linear layers round them."""

from __future__ import annotations

from normonnx.passes.fold.backward import fold_backward
from normonnx.passes.fold.branches import merge_branches
from normonnx.passes.fold.forward import fold_forward
from normonnx.passes.rewriter import Rewriter


def fold_all(rewriter: Rewriter) -> None:
    fold_backward(rewriter)
    # A forward fold can leave a MatMul two biases, and a merge leaves tensors with fewer readers.
    while True:
        changes = [fold_forward(rewriter), merge_branches(rewriter)]
        if not any(changes):
            return
        fold_backward(rewriter)
