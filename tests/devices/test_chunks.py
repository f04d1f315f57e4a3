"""The allocator that Vulkan's buffers are cut by."""

import itertools
import weakref

from hypothesis import given
from hypothesis import strategies as st

from eagerbackend._devices.chunks import Chunks
from tests.support import SETTINGS


class Chunk:
    def __init__(self, size):
        self.size = size


@SETTINGS
@given(st.lists(st.tuples(st.integers(1, 90 << 20), st.none() | st.integers(0, 99)), max_size=60))
def test_blocks_lie_apart_and_all_chunks_are_let_go(steps):
    chunks, blocks, alive = Chunks(Chunk), [], weakref.WeakSet()

    def take(nbytes):
        chunk, offset, address = chunks.take(nbytes)
        assert offset % 256 == 0 and offset + nbytes <= chunk.size > 64 << 20
        blocks.append((id(chunk), offset, offset + nbytes, address))
        alive.add(chunk)

    for nbytes, freed in steps:
        take(nbytes)
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(sorted(blocks)))
        if freed is not None:
            chunks.give_back(blocks.pop(freed % len(blocks))[3])
        assert set(map(id, alive)) == {block[0] for block in blocks}
    for block in blocks:
        chunks.give_back(block[3])
    assert not alive
