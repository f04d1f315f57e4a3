"""Objects that a forked child must keep, since freeing them would wait for its parent's threads."""

import ctypes


def never_free(item: object) -> None:
    """Not even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
