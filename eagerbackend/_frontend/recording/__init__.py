"""Puts a bound call into the queue, with all that has to be in order first."""
