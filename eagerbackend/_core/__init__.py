"""Definitions that every stage shares."""
