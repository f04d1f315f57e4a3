"""Compiler processes and the kernel cache."""
