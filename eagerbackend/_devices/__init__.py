"""Devices, their memory, and kernel launches. Knows nothing of aten."""
