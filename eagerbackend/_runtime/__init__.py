"""Queues and runs recorded ops, and moves data between torch storages and devices."""
