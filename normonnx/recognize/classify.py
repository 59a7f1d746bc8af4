"""From a meaning to the `Norm` that it is.

Every norm has the form  scale · (x - centre) / sqrt(variance + ε) + slope · x + bias.
The centre and the variance tell the family, and the axes they are taken over tell the kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from normonnx.graph.constants import Constants
from normonnx.norm import Norm
from normonnx.recognize import kinds, mixtures
from normonnx.recognize.algebra import (
    INPUT,
    UNIT,
    ZERO,
    Mean,
    NoMeaning,
    Polynomial,
    Root,
    X,
    depends_on_input,
    product,
    variance,
)
from normonnx.recognize.layout import Pieces, size_of
from normonnx.recognize.parameters import materialize
from normonnx.recognize.terms import Terms, bessel_factor
from normonnx.recognize.trace import Meaning

_NOT_A_MEAN = "what it subtracts from its input is not a mean"


@dataclass(frozen=True)
class Classified:
    norm: Norm
    #: False if the stored statistics were merged into other constants, so that only their effect
    #: is known.
    has_true_statistics: bool = True


def deviations(polynomial: Polynomial) -> list[Root]:
    return [a for a in polynomial.atoms if isinstance(a, Root) and depends_on_input(a)]


def classify(meaning: Meaning, constants: Constants, spelled_with: Sequence[str]) -> Classified:
    """The op types that it is `spelled_with` decide between kinds that fit equally well."""
    terms = _terms(meaning, constants)
    squares = [
        a.over for a in terms.variance.atoms if isinstance(a, Mean) and a.of is X and a.power == 2
    ]
    if not squares:
        raise NoMeaning("what is under the square root is not a variance")
    (over, *others), epsilon = squares, terms.offset.number()
    is_centred = terms.centres.keys() == {over} and abs(terms.centres[over] - 1) < 3e-7
    if others or terms.shift or epsilon is None or (terms.centres and not is_centred):
        return Classified(mixtures.switchable(terms))

    factor = terms.variance.by_input().get(product((Mean(X, 2, over), 1)), ZERO)
    expected = variance(over) if is_centred else (INPUT**2).mean(over)
    if not factor or not terms.variance.is_close(expected * factor):
        raise NoMeaning("what is under the square root is not the variance of what is divided")
    if epsilon < 0:
        raise NoMeaning("its epsilon is negative")
    norm = _with_affine(terms, epsilon)
    is_length = not is_centred and not epsilon and factor.is_close(size_of(over))
    if is_length and not terms.bias and (weight := kinds.weight(norm, over, terms.layout)):
        return Classified(weight)
    norm = _with_variance_factor(norm, factor, over, is_centred)
    if terms.slope:
        return Classified(*mixtures.batch_instance(terms, norm, over, is_centred))
    if is_centred:
        return Classified(kinds.centred(norm, over, terms.layout, spelled_with))
    return Classified(kinds.uncentred(norm, over, terms.layout))


def _terms(meaning: Meaning, constants: Constants) -> Terms:
    roots = deviations(meaning.polynomial)
    if len(roots) != 1:
        raise NoMeaning("it divides by more than one statistic")
    (root,), parts = roots, meaning.polynomial.by_input()
    if deviations(root.of):
        raise NoMeaning("its epsilon is outside the square root")
    scale = parts.pop(product((X, 1), (root, -1)), ZERO)
    if not scale:
        raise NoMeaning("it does not divide its input by a deviation")
    slope, bias, shift = (parts.pop(k, ZERO) for k in (product((X, 1)), UNIT, product((root, -1))))
    centres = {}
    for monomial, coefficient in parts.items():
        (mean, power), *others = monomial - {(root, -1)} or [(None, 0)]
        weight = coefficient.multiple_of(scale)
        if not isinstance(mean, Mean) or (mean.of, mean.power, power) != (X, 1, 1):
            raise NoMeaning(_NOT_A_MEAN)
        if others or weight is None or (root, -1) not in monomial:
            raise NoMeaning(_NOT_A_MEAN)
        centres[mean.over] = -weight
    offset = root.of.by_input().get(UNIT, ZERO)
    measured = root.of - offset
    return Terms(meaning.layout, constants, scale, bias, slope, centres, shift, measured, offset)


def _with_affine(terms: Terms, epsilon: float) -> Norm:
    """A norm whose kind is still to be chosen."""
    parameters = {
        name: materialize(coefficient, terms.layout, terms.constants)
        for name, coefficient, neutral in (("scale", terms.scale, 1), ("bias", terms.bias, 0))
        if coefficient.number() != neutral
    }
    return Norm(kinds.UNDECIDED, parameters=parameters, epsilon=epsilon)


def _with_variance_factor(norm: Norm, factor: Polynomial, over: Pieces, is_centred: bool) -> Norm:
    if factor.is_close(1, 2e-7):
        return norm
    if is_centred and factor.is_close(bessel_factor(over), 2e-7):
        return replace(norm, correction=1)
    number = factor.number()
    if number is None or number <= 0:
        raise NoMeaning("its variance is multiplied by something other than a positive constant")
    return norm.with_variance_factor(number)
