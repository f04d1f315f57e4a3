"""What a caller does with the address or the storage that it has asked for.

An address is an integer, whose uses cannot be watched. So the caller's code is read, and whatever
is not known to be harmless counts as keeping it.
"""

import enum
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any

from eagerbackend._core import dataflow


class _Holds(enum.Enum):
    """What a value is, or has in it."""

    STORAGE = enum.auto()
    ADDRESS = enum.auto()
    KEYS = enum.auto()  # a set or a dict, with addresses as its keys alone


_SIZES = {"nbytes", "size", "element_size", "device", "is_shared"}
_TESTS = "COMPARE_OP", "IS_OP", "POP_", "TO_BOOL", "UNARY_NOT"
_CARRIERS = set(
    """BINARY_OP BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_STRING BUILD_TUPLE
    CONVERT_VALUE FOR_ITER FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC GET_ITER LIST_APPEND MAP_ADD
    SET_ADD UNPACK_SEQUENCE""".split()
)
_CARRYING_METHODS = {"items", "keys", "sort"}
_VALUE_METHODS = {"get", "setdefault", "values"}
_KEYED_METHODS = {"add", "discard", "get", "setdefault"}
_FILLING_METHODS = {"append", "count", "extend", "index", "update"}
_CONTAINERS = {"Counter", "OrderedDict", "defaultdict", "dict", "list", "set"}
_CARRYING_CALLS = {*_CONTAINERS, *"frozenset hex int max min sorted str sum tuple zip".split()}
_FINAL_CALLS = {"id", "len", "print"}
_READERS_BY_NAME = {"eval", "exec", "globals", "locals", "vars"}
_NEWEST_KNOWN_PYTHON = 3, 14


def may_be_used(frame: FrameType, method: str) -> bool:
    """Whether memory may be touched through the result of `method`, which `frame` is calling."""
    if sys.version_info[:2] > _NEWEST_KNOWN_PYTHON:
        return True
    caller, holds = _Caller(frame), _Holds.STORAGE if method.endswith("storage") else _Holds.ADDRESS
    return not caller.is_calling(method) or caller.keeps(caller.call, holds)


class _Caller:
    def __init__(self, frame: FrameType) -> None:
        self._frame, self._code = frame, frame.f_code
        self.flow = dataflow.of(self._code)
        self.call = self.flow.index_at(frame.f_lasti)
        self._followed: set[tuple[int, _Holds]] = set()
        self._parameters = self._code.co_varnames[
            : self._code.co_argcount + self._code.co_kwonlyargcount
        ]

    def is_calling(self, function: str) -> bool:
        """If not, there is C code between, which gets the result."""
        callee = self._callee(self.call)
        is_comprehension = callee is not None and callee.name == "MAKE_FUNCTION"
        return callee is not None and (is_comprehension or callee.argument == function)

    def is_running(self, code: CodeType) -> bool:
        """`is_calling`, also through a variable of another name."""
        if self.is_calling(code.co_name):
            return True
        if (callee := self._callee(self.call)) is None or callee.name != "LOAD":
            return False
        name = callee.argument
        function = self._frame.f_locals.get(name, self._frame.f_globals.get(name))
        return type(function) is FunctionType and function.__code__ is code

    def keeps(self, maker: int, holds: _Holds = _Holds.ADDRESS) -> bool:
        """Whether that instruction's result may get to something that touches the memory."""
        if (maker, holds) in self._followed:
            return False
        self._followed.add((maker, holds))
        users = self.flow.users[maker]
        return not users or any(self._kept_by(*user, holds) for user in users)

    def _kept_by(self, index: int, position: int, holds: _Holds) -> bool:
        name, argument, _ = self.flow.instructions[index]
        if name.startswith(_TESTS):
            return False
        if name == "STORE":
            loads = self.flow.loads[argument]
            return not self._is_private(argument) or any(self.keeps(i, holds) for i in loads)
        if name == "RETURN_VALUE" and self._frame.f_back is not None:
            outer = _Caller(self._frame.f_back)
            return not outer.is_running(self._code) or outer.keeps(outer.call, holds)
        if holds is not _Holds.STORAGE:
            return self._address_kept_by(index, position, in_keys=holds is _Holds.KEYS)
        if name == "ATTRIBUTE":
            return self.keeps(index) if argument == "data_ptr" else argument not in _SIZES
        callee = self._callee(index)
        return callee is None or callee[:2] not in (("LOAD", "id"), ("LOAD", "len"))

    def _address_kept_by(self, index: int, position: int, *, in_keys: bool) -> bool:
        name, argument, operands = self.flow.instructions[index]
        # A remainder is no address, but text that has one in it can be compiled or parsed.
        if name == "CONTAINS_OP" or (name, argument, position) == ("BINARY_OP", "%", 0):
            return False
        if name == "SUBSCRIPT":  # a lookup may also insert its key
            if position == 1:
                return self._kept_in_container(operands[0], in_keys=True)
            return not in_keys and self.keeps(index)
        if name == "STORE_SUBSCR":  # of a value, in a container, under a key
            return position != 1 and self._kept_in_container(operands[1], in_keys=position == 2)
        if name == "ATTRIBUTE":
            if argument in ("add", "append", "discard") or (in_keys and argument in _VALUE_METHODS):
                return False
            return argument not in (*_CARRYING_METHODS, *_VALUE_METHODS) or self.keeps(index)
        if name in _CARRIERS:
            is_key = (name, position) == ("MAP_ADD", 0)
            return self.keeps(index, _Holds.KEYS if is_key else _Holds.ADDRESS)
        if name == "YIELD_VALUE" and self._frame.f_back is not None:
            outer = _Caller(self._frame.f_back)
            return outer._kept_by_call(outer.call, 2)
        return self._kept_by_call(index, position)

    def _kept_by_call(self, index: int, position: int) -> bool:
        """The first two operands are what is called."""
        if (callee := self._callee(index)) is None:
            return True
        if position < 2 and callee.name == "ATTRIBUTE":
            return self.keeps(index)
        if callee.name == "ATTRIBUTE" and callee.argument in (*_KEYED_METHODS, *_FILLING_METHODS):
            is_key = position == 2 and callee.argument in _KEYED_METHODS
            is_returned = position > 2 and self.keeps(index)
            return is_returned or self._kept_in_container(callee.operands[0], in_keys=is_key)
        if callee.name == "LOAD" and callee.argument in _CARRYING_CALLS:
            return self.keeps(index)
        return callee.name != "LOAD" or callee.argument not in _FINAL_CALLS

    def _kept_in_container(self, makers: frozenset[int], *, in_keys: bool) -> bool:
        """Only one that this function made is known to be a container, and can be followed."""
        source = self._only(makers)
        if source is None or source.name != "LOAD" or source.argument in self._parameters:
            return True
        stores = (one for one in self.flow.instructions if one[:2] == ("STORE", source.argument))
        origins = [origin for store in stores for origin in store.operands[0]]
        holds = _Holds.KEYS if in_keys else _Holds.ADDRESS
        return not origins or any(
            not self._makes_container(origin) or self.keeps(origin, holds) for origin in origins
        )

    def _makes_container(self, index: int) -> bool:
        if (callee := self._callee(index)) is None:
            return self.flow.instructions[index].name.startswith("BUILD_")
        return callee.name == "MAKE_FUNCTION" or callee.argument in _CONTAINERS

    def _is_private(self, variable: str) -> bool:
        """Whether no other code reads it."""
        code = self._code
        if not _READERS_BY_NAME.isdisjoint(self.flow.loads):
            return False
        if variable in code.co_varnames and variable not in code.co_cellvars:
            return True
        is_script = code.co_name == "<module>" and _is_script(self._frame.f_globals)
        return (is_script or variable in code.co_cellvars) and not _is_read_inside(code, variable)

    def _callee(self, index: int) -> dataflow.Instruction | None:
        name, _, operands = self.flow.instructions[index]
        sources = map(self._only, operands[:2] if name == "CALL" else [])
        return next((one for one in sources if one is None or one.name != "PUSH_NULL"), None)

    def _only(self, makers: frozenset[int]) -> dataflow.Instruction | None:
        return self.flow.instructions[min(makers)] if len(makers) == 1 else None


def _is_script(names: dict[str, Any]) -> bool:
    """An imported module's variables have other readers, and a prompt's get more."""
    is_whole = "__file__" in names or sys.argv[:1] == ["-c"]
    return names.get("__name__") == "__main__" and is_whole and not sys.flags.inspect


def _is_read_inside(code: CodeType, variable: str) -> bool:
    return any(
        variable in (*part.co_names, *part.co_freevars) or _is_read_inside(part, variable)
        for part in code.co_consts
        if isinstance(part, CodeType)
    )
