"""Runs pending work, and moves data between torch storages and devices."""
