"""What kernels are planned and compiled for. It is plain data, so the device may be absent."""

from typing import NamedTuple

# No kernel's code depends on these fields, but only the choice of kernels.
PLANNING_FIELDS = """most_buffers largest_buffer wide_from vectors_from most_passes most_work
    matrix_shapes""".split()


class Target(NamedTuple):
    """`backend` is cpu, refbackend, vulkan or cuda. `features` are a CPU's instruction sets, by
    Linux's names, or a GPU's optional types."""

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
    processor: str = ""  # the vendor and model that a CPU's code is tuned for, if any
    vector_bytes: int = 16  # of a CPU's register
    vector_registers: int = 16
    workgroup_bytes: int = 0  # of the memory that a GPU's threads share
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # rows, columns and depth, for halves

    @property
    def is_gpu(self) -> bool:
        return self.backend in ("vulkan", "cuda")

    @property
    def is_host(self) -> bool:
        """Whether its buffers are host memory, which torch's own kernels can use as they are."""
        return not self.is_gpu

    @property
    def is_intel(self) -> bool:
        return self.processor.startswith("GenuineIntel")

    @property
    def compute_capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    def for_compiler(self) -> "Target":
        """All that the compiler is told, and so the target's part of a kernel's key."""
        return self._replace(**{name: self._field_defaults[name] for name in PLANNING_FIELDS})
