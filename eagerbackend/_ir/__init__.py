"""Sizes, values, steps and recipes: what rules write and the scheduler reads."""
