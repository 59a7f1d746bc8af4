"""The CUDA kernels pass the CPU kernels' tests of values, with this folder's `run`."""

from kernels.test_values import *  # noqa: F403
