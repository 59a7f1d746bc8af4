"""Lower limits on a variance, on a deviation or on a length, in the one form sqrt(max(s, ε²))."""

from __future__ import annotations

from normonnx.recognize.algebra import AtLeast, Extreme, Polynomial, Root, is_mean_square


def limited(value: Polynomial, limit: Polynomial, is_upper: bool) -> Polynomial | None:
    """max(value, limit), or min if `is_upper`. None unless a statistic meets a number."""
    scaling, bare = value.without_common_extremes()
    own_scaling, bare_limit = limit.without_common_extremes()
    number = bare_limit.number()
    if number is None or number < 0 or (number and scaling != own_scaling):
        return None
    if is_upper:
        # Keras limits the inverse of the length from above.
        square = _square_of_root(bare, -1) if number else None
        result = None if square is None else _at_least(square**-1, number**-2) ** -0.5
    elif is_mean_square(bare):
        result = _at_least(bare, number)
    else:
        square = _square_of_root(bare, 1)
        result = None if square is None else _at_least(square, number**2) ** 0.5
    return None if result is None else result * Polynomial({scaling: 1.0})


def is_positive(value: Polynomial) -> bool:
    if len(value.terms) != 1:
        return False
    ((monomial, factor),) = value.terms.items()
    return factor > 0 and all(isinstance(a, Extreme) and a.is_positive for a, _ in monomial)


def _at_least(square: Polynomial, limit: float) -> Polynomial:
    return Polynomial.of(AtLeast(square, limit)) if limit else square


def _square_of_root(value: Polynomial, power: int) -> Polynomial | None:
    """The square of a positive multiple of sqrt(mean square) to the power, if it is one."""
    for root in (atom for atom in value.atoms if isinstance(atom, Root)):
        if is_mean_square(root.of) and (value.multiple_of(Polynomial.of(root, power)) or 0) > 0:
            return value**2
    return None
