"""Decides once for each signature of a call: its results' layouts, its steps and its checks."""
