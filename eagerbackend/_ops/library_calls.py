"""The ops that a host device leaves to torch's own kernels, and still records.

Such an op has to be deterministic, and unable to fail on its data. The sizes of its results are
those of its operands, unless `shapes` has a formula for them.
"""

# These write straight into pooled buffers. The others' results are taken over from torch.
WITH_OUT = frozenset("mm addmm bmm baddbmm mv addmv cat stack".split())

_WITH_BACKWARD = [
    "convolution",
    "_scaled_dot_product_flash_attention_for_cpu",
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    *(f"{kind}avg_pool{n}d" for kind in ("", "_adaptive_") for n in (2, 3)),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "linear1d", "bilinear2d")),
]
LIBRARY_CALLS = WITH_OUT | {
    *_WITH_BACKWARD,
    *(f"{name}_backward" for name in _WITH_BACKWARD),
    *"""dot roll constant_pad_nd embedding_dense_backward nll_loss_backward nll_loss2d_backward
    _fft_c2c _fft_r2c _fft_c2r _int_mm _weight_int8pack_mm _weight_int4pack_mm_for_cpu""".split(),
}

_LAPACK = (
    """cholesky cholesky_inverse cholesky_solve geqrf lu_unpack ormqr triangular_solve""".split()
)


def is_linear_algebra(name: str) -> bool:
    """These are torch's on purpose too. They run at once, since they can fail on their data."""
    return name.lstrip("_").startswith("linalg_") or name in _LAPACK
