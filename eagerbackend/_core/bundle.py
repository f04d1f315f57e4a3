"""Kernel bundles: compiled kernels for one target, in one file.

Format 1 is a zip archive. ``manifest.json`` has ``format``, ``target``, perhaps ``processor``,
``runtime`` (IREE's major and minor version) and ``kernels``, which maps the SHA-256 of a kernel's
description and launch convention to a module and a position in it. Each module is a member named by
its own SHA-256. The format number also stands for the meaning of a description.
"""

import hashlib
import importlib.metadata
import json
import os
import shlex
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from eagerbackend._core.contraction import Attention, Product
from eagerbackend._core.kernel import KEEPS_NAN, Kernel, Node, launch_convention
from eagerbackend._core.target import Target

FORMAT = 1
# How the format spells the conventions that it began with.
_FIRST_CONVENTIONS = {"groups 6": "", "workgroups 6 256 32768 32": " by workgroups of 256"}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _runtime_version() -> str:
    return ".".join(importlib.metadata.version("iree-base-runtime").split(".")[:2])


def _spelled(node: Node) -> Node:
    """The format writes a plain product as its form or its side, and no width of zero."""
    own = node.attr
    if isinstance(own, Product) and own == Product(own.form, own.side):
        return node._replace(attr=own.side or own.form)
    return node._replace(attr=own[:3]) if isinstance(own, Attention) and not own.width else node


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
        if KEEPS_NAN in own.features and KEEPS_NAN not in target.features:
            return False
        # Newer NVIDIA GPUs run older PTX. A device never asks for a type that it lacks.
        return own.backend != "cuda" or own.compute_capability <= target.compute_capability

    def planned_for(self, target: Target) -> Target:
        """A processor that runs the bundle chooses kernels as the one it was recorded for does."""
        if target.backend != "cpu" or not self.fits(target):
            return target
        return target._replace(features=self.target.features, processor=self.target.processor)

    def find(self, kernel: Kernel) -> bytes | None:
        module, position = self._kernels.get(_name_of(kernel, self.target), (None, 0))
        return module and bytes([position]) + self._modules[module]

    @property
    def command(self) -> str:
        """The command that records it again. A bundle does not know its script."""
        backend, arch = self.target[:2]
        target = arch if backend == "cuda" or arch.startswith("x86-64-v") else backend
        return f"eagerbackend bundle --target {target} -o {shlex.quote(str(self.path))} SCRIPT ARGS"

    def __str__(self) -> str:
        return f"the bundle {self.path} (for {self.target.backend}, {self.target.arch})"


def write(path: Path, target: Target, binaries: Mapping[Kernel, bytes]) -> None:
    """The file appears whole or not at all."""
    modules = {_digest(binary[1:]): binary[1:] for binary in binaries.values()}
    kernels = {_name_of(kernel, target): (_digest(b[1:]), b[0]) for kernel, b in binaries.items()}
    manifest = {"format": FORMAT, "target": target[:3], "runtime": _runtime_version()}
    manifest |= {"processor": target.processor, "kernels": kernels}
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for name, module in modules.items():
                archive.writestr(name, module)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
