import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import noise, statistics

from normonnx import InputError, reference

shapes = st.lists(st.integers(2, 4), min_size=3, max_size=5).map(tuple)
seeded = settings(max_examples=25, deadline=None, derandomize=True)


def same(left, right):
    assert_allclose(left, right, rtol=0, atol=1e-9)


@seeded
@given(shapes)
def test_group_norm_lies_between_layer_and_instance_norm(shape):
    x, (scale, bias, *_) = noise(*shape), statistics(shape[1]).values()
    wide = (-1, *[1] * (len(shape) - 2))
    layer = reference.layer_norm(x, scale.reshape(wide), bias.reshape(wide), range(1, len(shape)))
    same(reference.group_norm(x, scale, bias, 1), layer)
    same(reference.group_norm(x, scale, bias, shape[1]), reference.instance_norm(x, scale, bias))


@seeded
@given(shapes)
def test_instance_norm_is_batch_norm_of_one_sample(shape):
    x, (scale, bias, *_) = noise(1, *shape[1:]), statistics(shape[1]).values()
    same(reference.instance_norm(x, scale, bias), reference.batch_norm(x, scale, bias))


@seeded
@given(shapes)
def test_the_mixtures_at_their_extremes(shape):
    x, stored = noise(*shape), list(statistics(shape[1]).values())
    batch, instance = reference.batch_norm(x, *stored), reference.instance_norm(x, *stored[:2])
    for gate, expected in enumerate((instance, batch)):
        same(reference.batch_instance_norm(x, *stored, np.full(shape[1], gate)), expected)
    layer = reference.group_norm(x, *stored[:2], 1)
    for logits, expected in zip(np.eye(3) * 1000, (instance, layer, batch), strict=True):
        same(reference.switchable_norm(x, *stored, logits, logits), expected)


def test_values_worked_out_by_hand():
    x = np.array([[3.0, 4.0], [0.0, 2.0]])
    same(reference.layer_norm(x, epsilon=0), [[-1, 1], [-1, 1]])
    same(reference.batch_norm(x, epsilon=0), [[1, 1], [-1, -1]])
    same(reference.batch_norm(x, [2, 1], [0, 1], [1, 0], [3, 0], epsilon=1), [[2, 5], [-1, 3]])
    same(reference.rms_norm(x, epsilon=0), x / np.sqrt([[12.5], [2]]))
    same(reference.weight_norm(x, [10, 3]), [[6, 8], [0, 3]])
    same(reference.mean_only_batch_norm(x, [1, 1], [3, 0]), [[1, 5], [-2, 3]])


def test_switchable_norm_with_the_unbiased_variance():
    x, logits = np.array([[[0.0, 2.0], [4.0, 6.0]]]), np.array([0, 1000.0, 0])
    ones, zeros = np.ones(2), np.zeros(2)
    y = reference.switchable_norm(x, ones, zeros, zeros, ones, logits, logits, 0, correction=1)
    # Each plane has the unbiased variance 2, and the planes' means lie 2 from the whole mean.
    same(y, (x - 3) / np.sqrt(2 + 4))


def test_groups_must_divide_the_channels():
    with pytest.raises(InputError, match="divide"):
        reference.group_norm(noise(2, 6, 3), groups=4)
