"""Turns the PTX in a file into a library beside it, in which each kernel is a C function."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_OPERATORS |= {"xor": "^", "eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_FLOATS = {
    "abs": "fabs",
    "min": "fmin",
    "max": "fmax",
    "ex2": "exp2",
    "sqrt": "sqrt",
    "fma": "fma",
}
_FORMULAS = {
    "mov": "{0}",
    "neg": "-{0}",
    "not": "~{0}",
    "rcp": "1 / {0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "copysign": "copysign({1}, {0})",
    "prmt": "permute({0} | (uint64_t){1} << 32, {2})",
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
}
_ROUNDING = {"rmi": "floor", "rpi": "ceil", "rzi": "trunc", "rni": "rint"}
_SPECIAL = {"%tid.x": "t->tid", "%ctaid.x": "ctaid_x", "%ctaid.y": "ctaid_y"}


def _field(kind):
    return "u8" if kind == "pred" else re.sub("^b(?=\\d)", "u", kind)


class _Kernel:
    """A method named for an instruction takes its suffixes and operands, and returns C."""

    def __init__(self):
        self.registers, self._labels = {}, itertools.count()

    def value(self, operand, kind):
        if operand.startswith("!"):
            return "!" + self.value(operand[1:], kind)
        if re.fullmatch(r"%\w+|p|_", operand):
            return f"r[{self.registers.setdefault(operand, len(self.registers))}].{_field(kind)}"
        bits = _SPECIAL.get(operand) or re.sub(r"^0[fd]", "0x", re.sub(r"^__dyn\w+", "0", operand))
        return f"(Register){{.u64 = {bits}{' & 1' * (kind == 'pred')}}}.{_field(kind)}"

    def translate(self, statement):
        guard, name, rest = re.fullmatch(r"(?:@(\S+) )?(\S+)\s*(.*)", statement).groups()
        name, *suffixes = name.split(".")
        operands = [
            re.split(r",\s*", text[1:-1].strip()) if text[0] == "{" else text.strip("[]")
            for text in re.findall(r"\{[^}]*\}|[^,\s]+", rest)
        ]
        method = getattr(self, f"do_{name}", None)
        code = method(suffixes, *operands) if method else self.plain(name, suffixes, *operands)
        return f"if ({self.value(guard, 'pred')}) {{ {code}; }}" if guard else f"{{ {code}; }}"

    def plain(self, name, suffixes, target, *sources):
        kind = suffixes[-1]
        values = [self.value(source, kind) for source in sources]
        if kind[0] == "f" and name in _OF_FLOATS:
            result = f"{_OF_FLOATS[name]}{'f' * (kind == 'f32')}({', '.join(values)})"
        elif kind[0] in "su" and name in ("div", "rem"):  # a GPU does not trap
            result = f"{values[1]} ? (__int128){_FORMULAS[name].format(*values)} : -1"
        else:
            result = _FORMULAS[name].format(*values)
        return f"{self.value(target, kind)} = ({result}){' & 1' * (kind == 'pred')}"

    def do_mov(self, suffixes, target, source):
        if str is type(target) is type(source):
            return self.plain("mov", suffixes, target, source)
        bits = int(suffixes[0][1:]) // 2
        if isinstance(source, list):
            low, high = (self.value(part, f"u{bits}") for part in source)
            return f"{self.value(target, 'u64')} = {low} | (uint64_t){high} << {bits}"
        low, high = (self.value(part, f"u{bits}") for part in target)
        return f"uint64_t x = {self.value(source, 'u64')}; {low} = x; {high} = x >> {bits}"

    def do_mad(self, suffixes, target, a, b, c="0"):
        part, kind = suffixes
        if kind[0] == "f":
            return self.plain("mul", suffixes, target, a, b)
        whole = f"{kind[0]}{int(kind[1:]) * 2}" if part == "wide" else kind
        product = f"(unsigned __int128){self.value(a, kind)} * {self.value(b, kind)}"
        shift = kind[1:] if part == "hi" else 0
        return f"{self.value(target, whole)} = ({product} >> {shift}) + {self.value(c, whole)}"

    do_mul = do_mad

    def _shift(self, sign, kind, target, source, count):
        count = self.value(count, "u32")
        shifted = f"(__int128){self.value(source, kind)} {sign} ({count} < 64 ? {count} : 64)"
        return f"{self.value(target, kind)} = {shifted}"

    def do_shl(self, suffixes, *operands):
        return self._shift("<<", *suffixes, *operands)

    def do_shr(self, suffixes, *operands):
        return self._shift(">>", *suffixes, *operands)

    def do_shf(self, suffixes, *operands):
        target, low, high, count = (self.value(x, "u32") for x in operands)
        count = f"({count} & 31)" if "wrap" in suffixes else f"({count} < 32 ? {count} : 32)"
        shift = f"<< {count} >> 32" if "l" in suffixes else f">> {count}"
        return f"{target} = ({low} | (uint64_t){high} << 32) {shift}"

    def do_bfe(self, suffixes, target, source, start, count):
        (kind,), spare = suffixes, int(suffixes[0][1:]) - int(count)
        result = self.value(target, kind)
        return (
            f"{result} = {self.value(source, kind)} << {spare - int(start)}; {result} >>= {spare}"
        )

    def do_selp(self, suffixes, target, a, b, flag):
        target, a, b = (self.value(x, "u" + suffixes[0][1:]) for x in (target, a, b))
        return f"{target} = {self.value(flag, 'pred')} ? {a} : {b}"

    def do_setp(self, suffixes, target, a, b, other=None):
        test, a, b = suffixes[0], self.value(a, suffixes[-1]), self.value(b, suffixes[-1])
        unordered = f"({a} != {a} || {b} != {b})"
        tests = {"nan": unordered, "num": f"!{unordered}", "ne": f"{a} < {b} || {a} > {b}"}
        result = tests.get(test.removesuffix("u")) or f"{a} {_OPERATORS[test[:2]]} {b}"
        result += f" || {unordered}" * test.endswith("u")
        joined = f" {_OPERATORS[suffixes[1]]} {self.value(other, 'pred')}" if other else ""
        return f"{self.value(target, 'pred')} = ({result}){joined}"

    def do_cvt(self, suffixes, target, *sources):
        *rounding, kind, given = suffixes
        if "f16" in kind:
            halves = [f"to_{kind.removesuffix('x2')}({self.value(x, given)})" for x in sources]
            return f"{self.value(target, 'u32')} = (uint32_t){' << 16 | '.join(halves)}"
        x = (
            f"from_{given}({self.value(*sources, 'u16')})"
            if "f16" in given
            else self.value(*sources, given)
        )
        x = f"{_ROUNDING.get(''.join(rounding), '')}({x})"
        if kind[0] == "f":
            return f"{self.value(target, kind)} = {x}"
        if given[0] == "f":  # it saturates
            bits = int(kind[1:]) - (kind[0] == "s")
            least = f"-0x1p{bits}L" if kind[0] == "s" else "0"
            x = f"{x} != {x} ? 0 : (__int128)fmaxl(fminl({x}, 0x1p{bits}L - 1), {least})"
        return f"{self.value(target, kind[0] + '64')} = (Register){{.{kind} = {x}}}.{kind}"

    def _address(self, text):
        return " + ".join(self.value(part, "u64") for part in text.split("+"))

    def _places(self, suffixes, address, values):
        values, kind = [values] if isinstance(values, str) else values, _field(suffixes[-1])
        size = int(kind[1:]) // 8
        start = f"char* at = in_{suffixes[0]}({self._address(address)}, {size * len(values)})"
        return start, [(x, f"((Register*)(at + {i * size}))->{kind}") for i, x in enumerate(values)]

    def do_ld(self, suffixes, targets, address):
        whole = "s64" if suffixes[-1][0] == "s" else "u64"
        if suffixes[0] == "param":
            number, offset = re.fullmatch(r"\w+_(\d+)(\+\d+)?", address).groups("")
            place = f"((Register*)((char*)(parameters + {number}){offset}))->{_field(suffixes[-1])}"
            return f"{self.value(targets, whole)} = {place}"
        start, places = self._places(suffixes, address, targets)
        return "; ".join([start, *(f"{self.value(x, whole)} = {place}" for x, place in places)])

    def do_st(self, suffixes, address, sources):
        start, places = self._places(suffixes, address, sources)
        return "; ".join([start, *(f"{at} = {self.value(x, suffixes[-1])}" for x, at in places)])

    def do_bra(self, suffixes, label):
        return f"goto {label}"

    def do_brx(self, suffixes, index, table):
        return f"goto *{table}[{self.value(index, 'u32')}]"

    def do_ret(self, suffixes):
        return "t->state = ENDED; return"

    do_exit = do_ret

    def _meet(self, whom, *operands):
        posts = "".join(f"own[{i}] = {x}; " for i, x in enumerate(operands))
        return (
            f"{{ uint32_t* own = POST(t); {posts}}} WAIT(met{next(self._labels)}, WAITS_FOR_{whom})"
        )

    def do_bar(self, suffixes, *operands):
        assert suffixes == ["sync"]
        return self._meet("ALL")

    def do_shfl(self, suffixes, target, source, flipped, *_):
        other = f"POSTED(t, t->tid % 32 ^ {self.value(flipped, 'u32')} % 32)[0]"
        return (
            f"{self._meet('WARP', self.value(source, 'u32'))} {self.value(target, 'u32')} = {other}"
        )

    def do_cp(self, suffixes, *operands):
        if suffixes[1] == "commit_group":
            return "++t->batches"
        if suffixes[1] == "wait_group":
            return f"end_copies(t, {operands[0]})"
        target, source, _, size = operands
        places = self._address(target), self._address(source)
        return f"start_copy(t, {', '.join(places)}, {self.value(size, 'u32')})"

    def do_ldmatrix(self, suffixes, targets, address):
        pair = f"matrix_pair(t, {{}}, {'trans' in suffixes:d})"
        reads = (f"{self.value(x, 'u32')} = {pair.format(i)};" for i, x in enumerate(targets))
        return self._meet("WARP", self._address(address)) + " ".join(reads)

    def do_mma(self, suffixes, targets, a, b, sums):
        product = f"matrix_sum(t, {{}}, from_{suffixes[-2]})"
        added = ", ".join(
            f"{self.value(x, 'f32')} + {product.format(i)}" for i, x in enumerate(sums)
        )
        results = " ".join(f"{self.value(x, 'f32')} = sums[{i}];" for i, x in enumerate(targets))
        meeting = self._meet("WARP", *(self.value(x, "u32") for x in a + b))
        return f"{meeting} float sums[] = {{{added}}}; {results}"


def _function(name, parameters, body):
    kernel, lines = _Kernel(), []
    for table, labels in re.findall(pattern := r"([$\w]+):\s*\.branchtargets([^;]*);", body):
        lines.append(f"static void* {table}[] = {{{labels.replace('$L', '&&$L')}}};")
    for statement in re.split(r";|(?<=:)", re.sub(pattern, "", body)):
        statement = " ".join(statement.split()).lstrip("{} ")
        if statement and not statement.startswith("."):
            lines.append(statement + ";" if statement[-1] == ":" else kernel.translate(statement))
    code, size = "\n".join(lines), 4 * parameters.count(".param .b32")
    return f"""
        static void body_of_{name}(Thread* t) {{
          Register* r = t->r;
          if (t->resume) goto *t->resume;
          {code}
        }}
        void {name}(const unsigned* shape, const void* block, size_t size) {{
          REQUIRE(size == {size});
          run(body_of_{name}, {len(kernel.registers)}, shape, block);
        }}"""


def main(path):
    ptx = re.sub(r"//.*", "", Path(path).read_text())
    kernels = re.findall(
        r"\.entry (\w+)\((.*?)\).*?^\{(.*?)^\}\s*(?=\.visible|\Z)", ptx, re.S | re.M
    )
    source = '#include "machine.h"\n' + "".join(itertools.starmap(_function, kernels))
    flags = ["-shared", "-fPIC", "-w", "-fwrapv", "-march=native", "-ffp-contract=off"]
    command = ["cc", *flags, "-I", Path(__file__).parent, "-xc", "-", "-o", f"{path}.so", "-lm"]
    subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    main(sys.argv[1])
