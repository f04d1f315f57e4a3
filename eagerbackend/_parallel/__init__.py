"""Placement: modules that put a model on one device or several."""
