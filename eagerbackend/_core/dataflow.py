"""Which instructions of a Python function take the value that each one makes."""

import bisect
import dis
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_NO_EFFECT = {"PRECALL", "KW_NAMES", "NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG"}
_FILLING = {"LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD"}
_NO_RESULT = "STORE_", "POP_", "JUMP", "DELETE_", "END_FOR", "RETURN_CONST", "RAISE", "RERAISE"
_LAST = "RETURN_V", "RETURN_C", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)")
_Stack = list[frozenset[int]]


class Instruction(NamedTuple):
    """All reads of a variable have the name ``LOAD``, and all writes ``STORE``."""

    name: str
    argument: Any
    operands: _Stack  # for each, the instructions that may have made it


class Dataflow:
    def __init__(self, code: CodeType) -> None:
        self.instructions: list[Instruction] = []
        self.users = defaultdict[int, list[tuple[int, int]]](list)  # with the operand's position
        self.loads = defaultdict[str, list[int]](list)
        self._offsets: list[int] = []
        stack: _Stack = []
        ahead: dict[int, _Stack] = {}
        previous = None
        for raw in dis.get_instructions(code):
            stack = _merged(stack, ahead.pop(raw.offset, []))
            if raw.opcode in dis.hasjrel:
                lost = max(-dis.stack_effect(raw.opcode, raw.arg, jump=True), 0)
                left = stack[: len(stack) - lost]
                left += [frozenset()] * max(dis.stack_effect(raw.opcode, raw.arg, jump=True), 0)
                ahead[raw.argval] = _merged(left, ahead.get(raw.argval, []))
            self._run(raw, stack)
            if previous is not None and previous.opname == "PRECALL":  # which calls, once warm
                self._offsets[-1] = previous.offset
            previous = raw
            if raw.opname.startswith(_LAST):
                stack = []

    def index_at(self, offset: int) -> int:
        return bisect.bisect(self._offsets, offset) - 1

    def _run(self, raw: dis.Instruction, stack: _Stack) -> None:
        depth = raw.arg or 0
        if raw.opname in ("SWAP", "COPY", *_FILLING):  # a handler starts on an unknown stack
            stack[:0] = [frozenset()] * (depth + 2 - len(stack))
        if raw.opname == "SWAP":
            stack[-1], stack[-depth] = stack[-depth], stack[-1]
        elif raw.opname == "COPY":
            stack.append(stack[-depth])
        elif raw.opname not in _NO_EFFECT:
            for name, argument, taken, given in _steps(raw):
                index = len(self.instructions)
                operands = [stack.pop() if stack else frozenset() for _ in range(taken)][::-1]
                for position, makers in enumerate(operands):
                    for maker in makers:
                        self.users[maker].append((index, position))
                if name == "LOAD":
                    self.loads[argument].append(index)
                elif name in _FILLING and len(stack[-depth]) == 1:  # its result is the container
                    self.users[index] = self.users[min(stack[-depth])]
                self.instructions.append(Instruction(name, argument, operands))
                self._offsets.append(raw.offset)
                stack += [frozenset([index])] * given


def _steps(raw: dis.Instruction) -> Iterator[tuple[str, Any, int, int]]:
    """A name and an argument, and how many values are taken from the stack and put on it."""
    name, effect = raw.opname, dis.stack_effect(raw.opcode, raw.arg, jump=False)
    if kinds := _VARIABLE.findall(name):  # one instruction may stand for two
        variables = raw.argval if len(kinds) > 1 else [raw.argval]
        if raw.argrepr.startswith("NULL +"):
            yield "PUSH_NULL", None, 0, 1
        for kind, variable in zip(kinds, variables, strict=True):
            yield (kind, variable, 1, 0) if kind == "STORE" else (kind, variable, 0, 1)
        if raw.argrepr.endswith("+ NULL"):
            yield "PUSH_NULL", None, 0, 1
    elif name in ("CALL", "CALL_KW"):
        yield "CALL", raw.argval, raw.argval + 2 + (name == "CALL_KW"), 1
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield "ATTRIBUTE", raw.argval, 1, 1 + effect
    elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and raw.argrepr == "[]"):
        yield "SUBSCRIPT", None, 2, 1
    elif name == "BINARY_OP":
        yield name, raw.argrepr.removesuffix("="), 2, 1
    elif name == "RETURN_VALUE":
        yield name, None, 1, 0
    elif name.startswith(_NO_RESULT) or name in _FILLING:
        yield name, raw.argval, -effect, 0
    else:
        taken = int(not name.startswith(("LOAD_", "PUSH_NULL", "BUILD_")))
        taken = max(taken, 1 - effect)
        yield name, raw.argval, taken, taken + effect


def _merged(a: _Stack, b: _Stack) -> _Stack:
    short, long = sorted((a, b), key=len)
    extra = len(long) - len(short)
    return long[:extra] + [x | y for x, y in zip(long[extra:], short, strict=True)]


of = functools.lru_cache(maxsize=256)(Dataflow)
