"""Which weights of an attention its dropout keeps. No mask of the scores' size is stored.

With "seeds", each query has a random word, which is mixed with the number of each key. With "bits",
each query has a row of words that torch has drawn, with a bit for each key.
"""

from typing import Any

LEVELS = 1 << 24
_GOLDEN = 0x9E3779B9 - (1 << 32)
_MIXING = (16, 0x85EBCA6B - (1 << 32)), (13, 0xC2B2AE35 - (1 << 32))  # as in MurmurHash3


def level(seed: Any, key: Any) -> Any:
    """Evenly spread, from 0 to below `LEVELS`. Both are signed 32-bit values that wrap."""
    word = seed + key * _GOLDEN
    for bits, factor in _MIXING:
        word = (word ^ (word >> bits) & (1 << 32 - bits) - 1) * factor
    return (word >> 8) & LEVELS - 1
