"""The coefficients of a meaning that has the form of a norm."""

from __future__ import annotations

from dataclasses import dataclass

from normonnx.graph.constants import Constants
from normonnx.recognize.algebra import Polynomial
from normonnx.recognize.layout import Layout, Pieces, size_of
from normonnx.sizes import ratio


@dataclass(frozen=True)
class Terms:
    """(scale · (x - Σ weight · mean) + shift) / sqrt(spread + offset) + slope · x + bias."""

    layout: Layout
    constants: Constants
    scale: Polynomial
    bias: Polynomial
    slope: Polynomial
    #: The weight of the mean over each set of pieces.
    centres: dict[Pieces, float]
    shift: Polynomial
    #: What is under the root and depends on the input. No other field does.
    spread: Polynomial
    offset: Polynomial


def bessel_factor(over: Pieces) -> Polynomial:
    values = size_of(over)
    return Polynomial.of(1 if values == 1 else ratio(values, values - 1))
