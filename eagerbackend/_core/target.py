"""What kernels are planned and compiled for. It is plain data, so the device may be absent."""

from typing import NamedTuple


class Target(NamedTuple):
    """`backend` is cpu, refbackend, vulkan or cuda."""

    backend: str
    arch: str
    features: tuple[str, ...] = ()
    most_buffers: int = 48  # of one kernel
    largest_buffer: int = 1 << 62  # in bytes
    # From this many elements on, a GPU's positions take 64 bits. The sum of two must fit in 32.
    wide_from: int | None = None
    vectors_from: int | None = None  # so many points make a GPU's threads take several each
    most_passes: int = 1 << 40  # of all loops of a thread together
    most_work: int = 1 << 60  # of one launch, roughly in instructions

    @property
    def is_gpu(self) -> bool:
        return self.backend in ("vulkan", "cuda")

    @property
    def is_host(self) -> bool:
        """Whether its buffers are host memory, which torch's own kernels can use as they are."""
        return not self.is_gpu

    @property
    def has_matrix_units(self) -> bool:
        return self.backend == "cuda" and int(self.arch[3:]) >= 80
