"""Divides recorded ops into kernels and library calls. Imports neither MLIR nor IREE."""
