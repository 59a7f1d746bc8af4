"""The kernels' results against the float64 reference. These also run under emulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernels.cases import (
    ACTIVATIONS,
    AXES_NORMS,
    CASES,
    CHANNEL_NORMS,
    DTYPES,
    EVERY_OP,
    HARD_TOLERANCE,
    STATISTICS,
    Case,
    assert_matches,
    channel_axis,
    expected,
    suffixes,
)

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_statistic = pytest.mark.parametrize("case", STATISTICS, ids=str)


def positions(size):
    return sorted({0, 1, 15, 16, 17, size // 3, size // 2, size - 2, size - 1})


def with_value_at(call, position, value):
    x = call.x.copy()
    x.flat[position] = value
    return call.with_inputs(X=x)


def identity_call(suffix, values, dtype=np.float32):
    """A call whose norm leaves `values` as they are, so that only the epilogue acts."""
    call = Case("MeanOnlyBatchNorm", (1, 1, len(values)), suffix).call(dtype)
    return call.with_inputs(X=values.reshape(1, 1, -1), bias=[0], mean=[0])


@every_dtype
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(run, case, dtype):
    call = case.call(dtype)
    assert_matches(call, run(call))


@st.composite
def random_cases(draw):
    norm = draw(st.sampled_from(CHANNEL_NORMS + AXES_NORMS))
    least = 2 if "Response" in norm else 1
    shape = [
        *draw(st.lists(st.integers(1, 6), min_size=least, max_size=3)),
        draw(st.integers(1, 150)),
    ]
    shape = tuple(draw(st.permutations(shape)))
    rank, channels = len(shape), shape[channel_axis(norm)]
    first = draw(st.integers(0, rank - 1))
    last = rank - 1 if norm.startswith("Add") else draw(st.integers(first, rank - 1))
    axes = list(range(first, last + 1))
    if norm == "WeightNorm":
        axes = [axis for axis in range(rank) if axis not in axes] or axes
    groups = draw(st.sampled_from([n for n in range(1, channels + 1) if channels % n == 0]))
    attributes = {"axes": axes, "num_groups": groups, "epsilon": draw(st.sampled_from([1e-5, 0.1]))}
    return Case(norm, shape, draw(st.sampled_from(suffixes(norm))), attributes)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(case=random_cases(), dtype=st.sampled_from(DTYPES))
def test_random_shapes(run, case, dtype):
    call = case.call(dtype)
    assert_matches(call, run(call))


@every_statistic
def test_mean_far_from_zero(run, case):
    call = case.call()
    call = call.with_inputs(X=np.random.default_rng(0).normal(10_000, 1, case.shape))
    assert_matches(call, run(call), 1e-5)


@every_statistic
def test_mean_that_drifts_from_the_first_values(run, case):
    call = case.call()
    x = call.x.copy()
    x[..., :16] += 100
    x[:, :1] += 100
    call = call.with_inputs(X=x)
    assert_matches(call, run(call), 1e-5)


@every_statistic
@pytest.mark.parametrize("mean", [0, 10_000])
def test_outlier_anywhere(run, case, mean):
    plain = case.call()
    for position in positions(plain.x.size):
        call = with_value_at(plain.with_inputs(X=plain.x + mean), position, 30_000)
        assert_matches(call, run(call), HARD_TOLERANCE / 100)


@every_statistic
@pytest.mark.parametrize("value", [0, 0.1, -10_000.3])
def test_constant_data(run, case, value):
    call = case.call().with_inputs(X=np.full(case.shape, value))
    assert_matches(call, run(call))


@every_statistic
def test_zero_variance_without_epsilon(run, case):
    call = case.call().with_inputs(X=np.zeros(case.shape))
    call = call.with_attributes(epsilon=0.0) if "epsilon" in call.attributes else call
    assert_matches(call, run(call))


@every_dtype
@every_statistic
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_as_in_the_reference(run, case, value, dtype):
    plain = case.call(dtype)
    for position in (0, plain.x.size // 2, -1):
        call = with_value_at(plain, position, value)
        assert_matches(call, run(call))


@pytest.mark.parametrize(
    "case", [case for case in EVERY_OP if "floor" in case.call().attributes], ids=str
)
@pytest.mark.parametrize("guard", ["floor", "offset"])
@pytest.mark.parametrize("deviation", [0, 1e-14, 1e-12, 1e-6])
def test_a_tiny_guard_in_place_of_epsilon(run, case, guard, deviation):
    call = case.call().with_attributes(
        **{"epsilon": 0.0, "floor": 0.0, "offset": 0.0, guard: 1e-12}
    )
    call = call.with_inputs(X=call.x * deviation if deviation else np.full(case.shape, 0.1))
    assert_matches(call, run(call))


def test_float16_statistics_do_not_overflow(run):
    call = Case("RMSNorm", (3, 5000)).call(np.float16)
    call = call.with_inputs(X=np.clip(call.x.astype(float) * 20_000, -65_000, 65_000))
    assert_matches(call, run(call))


@pytest.mark.parametrize("suffix", ACTIVATIONS)
def test_activation_over_its_whole_range(run, suffix):
    far = np.geomspace(1e-30, 1e38, 2000)
    values = np.concatenate([np.linspace(-100, 100, 40_001), far, -far, [np.nan, np.inf, -np.inf]])
    call = identity_call(suffix, values)
    assert_matches(call, run(call), 4e-7)


@pytest.mark.parametrize("largest", [3, 1e3, 1e6])
def test_snake_keeps_its_sine_accurate(run, largest):
    values = np.concatenate([np.linspace(-1, 1, 20_001), [np.nan, np.inf]])
    call = identity_call("Snake", values).with_inputs(frequency=[largest], amplitude=[1])
    assert_matches(call, run(call), 5e-7)


def test_snake_stays_bounded_for_huge_arguments(run):
    call = identity_call("Snake", np.linspace(-1, 1, 2001))
    call = call.with_inputs(frequency=[1e30], amplitude=[1])
    np.testing.assert_allclose(run(call)[0] - call.x, 0.5, atol=0.5 + 1e-6)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("scale", [1, 1.5, 1 + 2**-8, 1 + 2**-11, 2**-5])
def test_every_16_bit_value_is_rounded_to_nearest_even(run, dtype, scale):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    call = Case("BatchNorm", values.shape, attributes={"epsilon": 0.0}).call(dtype)
    call = call.with_inputs(X=values, scale=[scale], bias=[0], mean=[0], var=[1])
    with np.errstate(all="ignore"):
        wanted = expected(call)[0].astype(np.float32).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(run(call)[0].astype(np.float32), wanted)


@every_statistic
@pytest.mark.parametrize("size", [1e-18, 1e15])
def test_both_ends_of_the_documented_range(run, case, size):
    call = case.call()
    signs = np.random.default_rng(0).choice([-size, size], case.shape)
    call = call.with_inputs(X=signs, **dict.fromkeys(call.inputs.keys() & {"residual"}, 0 * signs))
    call = call.with_attributes(epsilon=0.0) if "epsilon" in call.attributes else call
    assert_matches(call, run(call), 1e-5)
