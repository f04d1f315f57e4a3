"""Puts code of ours around functions of others."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(original: Function, body: Function) -> Function:
    """Looks like `original`, and calls `body` with that as its first argument."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return body(original, *args, **kwargs)

    return wrapper


def patch(owner: Any, name: str, body: Function) -> None:
    setattr(owner, name, around(getattr(owner, name), body))
