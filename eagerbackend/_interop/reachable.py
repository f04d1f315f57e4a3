"""The objects that some code or data can get at."""

import gc
import site
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

from eagerbackend._core.caller import PACKAGE

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_ATOMS = {str, bytes, int, float}
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen", PACKAGE)


def from_data(root: Any) -> Iterator[Any]:
    return _walk(root, follows_code=False)


def from_code(root: Any) -> Iterator[Any]:
    """Also through methods, closures, and the globals that the program's own functions name."""
    return _walk(root, follows_code=True)


def _walk(root: Any, *, follows_code: bool) -> Iterator[Any]:
    seen, waiting = {id(root): root}, [root]
    while waiting:
        item = waiting.pop()
        yield item
        if not issubclass(type(item), _CODE):
            parts: Iterable[Any] = gc.get_referents(item)
        else:
            parts = _used_by(item) if follows_code else ()
        for part in parts:
            if type(part) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)


def _used_by(item: Any) -> Iterator[Any]:
    if issubclass(type(item), type):
        yield from (*vars(item).values(), *item.__bases__)
    elif type(item) is types.FunctionType:
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
        if not item.__code__.co_filename.startswith(_LIBRARIES):
            names = set(_names_in(item.__code__))
            for value in [item.__globals__[name] for name in names & item.__globals__.keys()]:
                yield value
                if type(value) is types.ModuleType:
                    yield from (vars(value)[name] for name in names & vars(value).keys())


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield from _names_in(part)
