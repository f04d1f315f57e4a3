"""Threefry-2x32 with 20 rounds, the counter-based generator of Salmon, Moraes, Dror and Shaw."""

from typing import Any

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(low: Any, high: Any, key: Any, other_key: Any) -> tuple[Any, Any]:
    """Two words for a counter and a key of two. All are signed 32-bit values whose sums wrap."""
    keys = key, other_key, key ^ other_key ^ _PARITY
    a, b = low + key, high + other_key
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | (b >> 32 - bits) & (1 << bits) - 1)
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a, b
