"""Writes a shared library that has no code of its own.

`dlsym` searches a library's dependencies, so it stands in for one, and replaces one of its symbols.
"""

import struct
import sys

_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRTAB, _SYMTAB, _STRSZ, _SYMENT, _SONAME = 1, 4, 5, 6, 10, 11, 14


def empty_library(name: str, dependency: str, symbol: tuple[str, int] = ("", 0)) -> bytes:
    """It has no code. Its one `symbol` is a name for an address in this process."""
    with open(sys.executable, "rb") as python:
        model = python.read(64)  # for this machine's class, byte order and architecture
    dynamic_at, symbols_at, hashes_at, strings_at = 256, 384, 432, 452
    strings = f"\0{name}\0{dependency}\0{symbol[0]}\0".encode()
    size = strings_at + len(strings)
    header = model[:16] + struct.pack("H", 3) + model[18:24] + struct.pack("3Q", 0, 64, 0)
    header += model[48:52] + struct.pack("6H", 64, 56, 3, 0, 0, 0)
    for kind, start, length in ((_LOAD, 0, size), (_DYNAMIC, dynamic_at, 128), (_STACK, 0, 0)):
        header += struct.pack("2I6Q", kind, 6, start, start, start, length, length, 65536)
    entries = {_SONAME: 1, _NEEDED: len(name) + 2, _HASH: hashes_at, _SYMTAB: symbols_at}
    entries |= {_SYMENT: 24, _STRTAB: strings_at, _STRSZ: len(strings)}
    dynamic = b"".join(struct.pack("2Q", *entry) for entry in entries.items())
    image = (header.ljust(dynamic_at, b"\0") + dynamic).ljust(symbols_at + 24, b"\0")
    place = len(strings) - len(symbol[0].encode()) - 1
    image += struct.pack("IBBHQQ", place, _GLOBAL_FUNCTION, 0, _ABSOLUTE, symbol[1], 0)
    return image + struct.pack("5I", 1, 2, 1, 0, 0) + strings
