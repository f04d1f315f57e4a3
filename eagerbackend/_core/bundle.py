"""Kernel bundles: compiled kernels for one target, in one file.

Format 1 is a zip archive. ``manifest.json`` has ``format``, ``target``, perhaps ``processor`` and
``gpu``, ``runtime`` (IREE's major and minor version) and ``kernels``, which maps the SHA-256 of a
kernel's description and launch convention to a module and a position in it. Each module is a member
named by its own SHA-256. The format number also stands for the meaning of a description.
"""

import hashlib
import importlib.metadata
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from eagerbackend._core import system
from eagerbackend._core.contraction import Attention, Product
from eagerbackend._core.kernel import EXACT_HALVES, KEEPS_NAN, Kernel, Node, launch_convention
from eagerbackend._core.target import CUDA_MATRIX_UNITS, MatrixUnit, Target

FORMAT = 1
# How the format spells the conventions that it began with.
_FIRST_CONVENTIONS = {"groups 6": "", "workgroups 6 256 32768 32": " by workgroups of 256"}
# The fields of a target that decide which kernels a program asks for.
_CHOOSING_ON_CPU = "features", "processor"
_CHOOSING_ON_GPU = "vector_registers", "multiprocessors", "subgroup_size", "matrix_units"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _runtime_version() -> str:
    return ".".join(importlib.metadata.version("iree-base-runtime").split(".")[:2])


def _spelled(node: Node) -> Node:
    """The format writes a plain product as its form or its side, and no trailing defaults."""
    own = node.attr
    if isinstance(own, Product) and own == Product(own.form, own.side):
        return node._replace(attr=own.side or own.form)
    if isinstance(own, Attention):
        plain = Attention(*own[:3])
        return node._replace(attr=next(own[:n] for n in count(3) if own[n:] == plain[n:]))
    return node


def _name_of(kernel: Kernel, target: Target) -> str:
    """A field that is younger than the format is named only if it differs from its default."""
    kernel = kernel._replace(nodes=tuple(map(_spelled, kernel.nodes)))
    first, defaults = 10 if target.is_gpu else 7, kernel._field_defaults.items()
    younger = [field for field in [*kernel._asdict().items()][first:] if field not in defaults]
    convention = launch_convention(kernel, target)
    text = json.dumps([*kernel[:first], *younger]) + _FIRST_CONVENTIONS.get(convention, convention)
    return _digest(text.encode())


class Bundle:
    """Raises `ValueError` for a file that is damaged, or that this installation cannot run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_warned = False
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read("manifest.json"))
                version = manifest["format"]
                if version == FORMAT:
                    self._read(archive, manifest)
        except FileNotFoundError:
            raise ValueError("there is no such file") from None
        except (zipfile.BadZipFile, zlib.error, OSError, EOFError, LookupError, TypeError,
                ValueError, RuntimeError) as error:  # fmt: skip
            raise ValueError(f"the bundle is damaged ({error})") from None
        if version != FORMAT:
            raise ValueError(
                f"the bundle has format version {version}; this release reads {FORMAT}"
            )
        if self._runtime != _runtime_version():
            raise ValueError(
                f"the bundle is for version {self._runtime} of IREE's runtime, and "
                f"{_runtime_version()} is installed. Record it again with `{self.command}`"
            )

    def _read(self, archive: zipfile.ZipFile, manifest: dict) -> None:
        (backend, arch, features), processor = manifest["target"], manifest.get("processor", "")
        self.target = Target(backend, arch, tuple(features), processor=processor)
        if self.target.is_gpu:
            units = CUDA_MATRIX_UNITS if arch == "sm_80" else ()
            gpu = manifest.get("gpu", {"vector_registers": 256, "matrix_units": units})
            gpu["matrix_units"] = tuple(MatrixUnit(*unit) for unit in gpu["matrix_units"])
            self.target = self.target._replace(**gpu)
        self._runtime, self._kernels = manifest["runtime"], manifest["kernels"]
        self._modules = {name: archive.read(name) for name, _ in self._kernels.values()}
        if any(_digest(module) != name for name, module in self._modules.items()):
            raise ValueError("a checksum does not match")

    def fits(self, target: Target) -> bool:
        own = self.target
        if own.backend != target.backend:
            return False
        if own.backend == "cpu":
            return set(own.features) <= set(target.features)
        if own.backend == "cuda":  # newer GPUs run older PTX
            return own.compute_capability <= target.compute_capability
        return (  # a device never asks for a type that it lacks
            {KEEPS_NAN, EXACT_HALVES} & set(own.features) <= set(target.features)
            and own.subgroup_size in (0, target.subgroup_size)
            and own.workgroup_bytes <= target.workgroup_bytes
            and set(own.matrix_units) <= set(target.matrix_units)
        )

    def planned_for(self, target: Target) -> Target:
        """A device that runs the bundle chooses kernels as the one it was recorded for does."""
        if not self.fits(target):
            return target
        fields = _CHOOSING_ON_GPU if target.is_gpu else _CHOOSING_ON_CPU
        return target._replace(**{name: getattr(self.target, name) for name in fields})

    def find(self, kernel: Kernel) -> bytes | None:
        module, position = self._kernels.get(_name_of(kernel, self.target), (None, 0))
        return module and bytes([position]) + self._modules[module]

    @property
    def command(self) -> str:
        """The command that records it again. A bundle does not know its script."""
        backend, arch = self.target[:2]
        target = backend if arch in ("spirv", "x86_64", "aarch64") else arch
        return (
            f"eagerbackend bundle --target {target} -o {system.quoted(str(self.path))} SCRIPT ARGS"
        )

    def __str__(self) -> str:
        return f"the bundle {self.path} (for {self.target.backend}, {self.target.arch})"


def write(path: Path, target: Target, binaries: Mapping[Kernel, bytes]) -> None:
    """The file appears whole or not at all."""
    modules = {_digest(binary[1:]): binary[1:] for binary in binaries.values()}
    kernels = {_name_of(kernel, target): (_digest(b[1:]), b[0]) for kernel, b in binaries.items()}
    manifest: dict = {"format": FORMAT, "target": target[:3], "runtime": _runtime_version()}
    manifest |= {"processor": target.processor, "kernels": kernels}
    if target.is_gpu:
        manifest["gpu"] = {name: getattr(target, name) for name in _CHOOSING_ON_GPU}
        manifest["gpu"]["workgroup_bytes"] = target.workgroup_bytes
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for name, module in modules.items():
                archive.writestr(name, module)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
