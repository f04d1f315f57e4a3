"""What kernels are planned and compiled for. It is plain data, so the device may be absent."""

from typing import NamedTuple

# The compiler needs none of these fields. They decide which kernels are chosen, or how they start.
PLANNING_FIELDS = """most_buffers largest_buffer wide_from vectors_from most_passes most_work
    multiprocessors calling_convention""".split()


class MatrixUnit(NamedTuple):
    """A subgroup's product of two blocks of `dtype`, which adds to sums of 32 bits."""

    dtype: str
    rows: int
    columns: int
    depth: int


# Two of NVIDIA's `mma` instructions, side by side.
CUDA_MATRIX_UNITS = MatrixUnit("bf16", 16, 16, 16), MatrixUnit("f16", 16, 16, 16)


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
    vector_registers: int = 16  # of a thread; a GPU's have 32 bits
    workgroup_bytes: int = 0  # of the memory that a GPU's threads share
    multiprocessors: int = 128  # of a GPU; that of a large one if the driver does not say
    subgroup_size: int = 0  # the threads that can hand each other values, if any can
    matrix_units: tuple[MatrixUnit, ...] = ()  # at most one for a dtype
    calling_convention: str = "system-v"  # of a host's kernels. IREE's have it on Windows too.

    @property
    def is_gpu(self) -> bool:
        return self.backend in ("vulkan", "cuda")

    @property
    def is_host(self) -> bool:
        """Whether its buffers are host memory, which torch's own kernels can use as they are."""
        return not self.is_gpu

    @property
    def is_arm(self) -> bool:
        return "asimd" in self.features

    @property
    def has_tiles(self) -> bool:
        """Whether a CPU has the multiply-adds and the registers that contractions need."""
        return self.is_arm or {"avx2", "fma"} <= set(self.features)

    @property
    def is_intel(self) -> bool:
        return self.processor.startswith("GenuineIntel")

    @property
    def compute_capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    def unit_for(self, dtype: str) -> MatrixUnit | None:
        return next((unit for unit in self.matrix_units if unit.dtype == dtype), None)

    def for_compiler(self) -> "Target":
        """All that the compiler is told, and so the target's part of a kernel's key."""
        return self._replace(**{name: self._field_defaults[name] for name in PLANNING_FIELDS})
