"""Calls that are computed from other aten calls, which come back to the backend."""
