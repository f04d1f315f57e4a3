"""Pending work and its division into kernels. Imports neither MLIR nor IREE."""
