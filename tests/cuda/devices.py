"""What the launch plan can learn about a device."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Device:
    multiprocessors: int
    default_shared_bytes: int
    max_shared_bytes: int
    max_cluster_blocks: int
    architecture: int


H100 = Device(132, 48 * KIB, 227 * KIB, 8, 90)
A100 = Device(108, 48 * KIB, 163 * KIB, 1, 80)
L4 = Device(58, 48 * KIB, 99 * KIB, 1, 89)
T4 = Device(40, 48 * KIB, 64 * KIB, 1, 75)
# These two reach the plans of large tensors with small ones.
SMALL = Device(4, 16 * KIB, 40 * KIB, 8, 90)
SMALL_AND_OLD = Device(4, 16 * KIB, 40 * KIB, 1, 75)
