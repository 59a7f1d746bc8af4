"""The CUDA kernels pass the CPU kernels' tests of values, with this folder's `run`."""

from kernels.test_broadcast import (  # noqa: F401
    test_a_sum_of_many_tasks,
    test_either_may_be_the_smaller,
)
from kernels.test_values import *  # noqa: F403
