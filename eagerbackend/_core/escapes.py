"""What a caller does with the address or the storage that it has asked for.

An address is an integer, whose uses cannot be watched. So the caller's code is read, and whatever
is not known to be harmless counts as keeping it.
"""

import enum
import sys
from types import CodeType, FrameType
from typing import Any

from eagerbackend._core import dataflow


class Use(enum.Enum):
    NO_VALUES = enum.auto()  # compared or measured on the spot
    BRIEF = enum.auto()  # passed around in Python, to be compared, counted, shown or a key
    KEPT = enum.auto()


_SIZES = {"nbytes", "size", "element_size", "device", "is_shared"}
_TESTS = "COMPARE_OP", "IS_OP", "POP_", "TO_BOOL", "UNARY_NOT", "FORMAT_", "CONVERT_VALUE"
_CARRIERS = set(
    """BINARY_OP BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_TUPLE FOR_ITER GET_ITER
    LIST_APPEND MAP_ADD SET_ADD UNPACK_SEQUENCE""".split()
)
_CARRYING_METHODS = {"data_ptr", "items", "keys", "sort"}
_VALUE_METHODS = {"get", "setdefault", "values"}
_KEYED_METHODS = {"add", "discard", "get", "setdefault"}
_FILLING_METHODS = {"append", "count", "extend", "index", "update"}
_CONTAINERS = {"Counter", "OrderedDict", "defaultdict", "dict", "list", "set"}
_CARRYING_CALLS = {*_CONTAINERS, "frozenset", "int", "max", "min", "sorted", "sum", "tuple", "zip"}
_FINAL_CALLS = {"assertEqual", "assertNotEqual", "hex", "id", "len", "print"}


def use_by(frame: FrameType | None, function: str) -> Use:
    """For the result of `function`, which `frame` is calling."""
    if frame is None:
        return Use.KEPT
    caller = _Caller(frame)
    if not caller.is_calling(function):
        return Use.KEPT
    users = [caller.flow.instructions[user] for user, _ in caller.flow.users[caller.call]]
    if users and all(map(_needs_no_values, users)):
        return Use.NO_VALUES
    return Use.KEPT if caller.keeps(caller.call) else Use.BRIEF


def _needs_no_values(user: dataflow.Instruction) -> bool:
    if user.name == "ATTRIBUTE":
        return user.argument in _SIZES
    return user.name.startswith(_TESTS) or (user.name, user.argument) == ("BINARY_OP", "%")


class _Caller:
    def __init__(self, frame: FrameType) -> None:
        self._frame, self._code = frame, frame.f_code
        self.flow = dataflow.of(self._code)
        self.call = self.flow.index_at(frame.f_lasti)
        self._followed: set[tuple[int, bool]] = set()
        self._parameters = self._code.co_varnames[
            : self._code.co_argcount + self._code.co_kwonlyargcount
        ]

    def is_calling(self, function: str) -> bool:
        """If not, there is C code between, which gets the result."""
        callee = self._callee(self.call)
        is_comprehension = callee is not None and callee.name == "MAKE_FUNCTION"
        return callee is not None and (is_comprehension or callee.argument == function)

    def keeps(self, maker: int, in_keys: bool = False) -> bool:
        """Whether that instruction's result may give the address to something that uses it later.

        The result is the address, or holds it, perhaps only `in_keys` of a set or a dict.
        """
        if (maker, in_keys) in self._followed:
            return False
        self._followed.add((maker, in_keys))
        users = self.flow.users[maker]
        return not users or any(self._kept_by(*user, in_keys) for user in users)

    def _kept_by(self, index: int, position: int, in_keys: bool) -> bool:
        name, argument, operands = user = self.flow.instructions[index]
        if _needs_no_values(user) or name == "CONTAINS_OP":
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
            return self.keeps(index, (name, position) == ("MAP_ADD", 0))
        if name == "STORE":
            loads = self.flow.loads[argument]
            return not self._is_private(argument) or any(self.keeps(i, in_keys) for i in loads)
        if name == "CALL":
            return self._kept_by_call(index, position)
        if name in ("RETURN_VALUE", "YIELD_VALUE") and self._frame.f_back is not None:
            outer = _Caller(self._frame.f_back)
            if name == "YIELD_VALUE":
                return outer._kept_by_call(outer.call, 2)
            return not outer.is_calling(self._code.co_name) or outer.keeps(outer.call, in_keys)
        return True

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
        return callee.argument not in _FINAL_CALLS

    def _kept_in_container(self, makers: frozenset[int], *, in_keys: bool) -> bool:
        """Only one that this function made is known to be a container, and can be followed."""
        source = self._only(makers)
        if source is None or source.name != "LOAD" or source.argument in self._parameters:
            return True
        stores = (one for one in self.flow.instructions if one[:2] == ("STORE", source.argument))
        origins = [origin for store in stores for origin in store.operands[0]]
        return not origins or any(
            not self._makes_container(origin) or self.keeps(origin, in_keys) for origin in origins
        )

    def _makes_container(self, index: int) -> bool:
        if (callee := self._callee(index)) is None:
            return self.flow.instructions[index].name.startswith("BUILD_")
        return callee.name == "MAKE_FUNCTION" or callee.argument in _CONTAINERS

    def _is_private(self, variable: str) -> bool:
        """Whether no other code reads it."""
        code = self._code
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
