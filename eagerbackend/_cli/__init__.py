"""The ``eagerbackend`` command."""

import argparse
import atexit
import contextlib
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import eagerbackend as eb
from eagerbackend._api import torch_devices
from eagerbackend._cli import check, compare, script, warmup
from eagerbackend._compiler import disk_cache, extension, kernel_cache
from eagerbackend._compiler.workers import CompileError
from eagerbackend._core import bundle, options, system
from eagerbackend._devices import registry, targets
from eagerbackend._devices.bundling import BundlingDevice
from eagerbackend._devices.device import Device
from eagerbackend._interop import device_type, inheritance, reports
from eagerbackend._report.report import Report


class _Refusal(Exception):
    """Bad input to the command itself, as opposed to a failure of the user's script."""


def _default_device() -> str:
    return os.environ.get(options.DEVICE_VARIABLE) or "cpu"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eagerbackend", description=eb.__doc__)
    commands = parser.add_subparsers(required=True)

    run = commands.add_parser("run", help="run an unmodified script on the backend")
    run.add_argument("--as-cuda", action="store_true", help="give the script the GPUs as 'cuda'")
    run.add_argument("--device", help="default: cpu; with --as-cuda a list, default: every GPU")
    run.add_argument("--bundle", help="take kernels from this file")
    run.add_argument("--stats", action="store_true", help="print the statistics at the end")
    run.add_argument("--strict", action="store_true", help="raise in place of any fallback")
    run.add_argument("--verify", action="store_true", help="check each op against native torch")
    run.add_argument("--report", action="store_true", help="print where the time went, and why")
    run.add_argument("--report-file", type=Path, metavar="FILE", help="also save that as HTML")
    run.set_defaults(command=_run)

    both = commands.add_parser("compare", help="run a script natively and on the backend")
    both.set_defaults(command=_compare)

    record = commands.add_parser("bundle", help="record a script's kernels in one file")
    record.add_argument("--target", required=True, help=", ".join(targets.named()))
    record.add_argument("-o", "--output", type=Path, help="default: <script>.<target>.ebundle")
    record.set_defaults(command=_bundle)

    prepare = commands.add_parser("warmup", help="build the C++ modules and the common kernels")
    prepare.set_defaults(command=_warmup)

    for command in (both, prepare):
        command.add_argument("--device", default=_default_device())
    for command in (run, both):
        policies = ", ".join(options.COMPILE_POLICIES)
        command.add_argument("--compile", metavar="POLICY", help=f"when to wait: {policies}")
    for command in (run, both, record):
        command.add_argument("-m", dest="is_module", action="store_true", help="it is a module")
        command.add_argument("script")
        command.add_argument("arguments", nargs=argparse.REMAINDER)

    commands.add_parser("info", help="show versions and devices").set_defaults(command=_info)
    test = commands.add_parser("check", help="test a device's answers and measure its speed")
    test.add_argument("--device", help="default: the first hardware GPU, or else cpu")
    test.set_defaults(command=_check_device)
    cache = commands.add_parser("cache", help="show or clear the kernel cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.set_defaults(command=_cache)
    return parser


def _writable(path: Path) -> Path:
    """Absolute, since the script may change its folder."""
    path = path.expanduser().absolute()
    if not os.access(path if path.exists() else path.parent, os.W_OK) or path.is_dir():
        raise _Refusal(f"{path} cannot be written")
    return path


def _or_refusal(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (eb.DeviceError, ValueError) as error:
        raise _Refusal(error) from None


def _set_options(given: argparse.Namespace, *names: str) -> None:
    """For child processes too."""
    for name in (name for name in names if getattr(given, name)):
        value = getattr(given, name)
        _or_refusal(eb.configure, **{name: value})
        text = os.path.abspath(os.path.expanduser(value)) if name == "bundle" else str(value)
        os.environ[options.variable_of(name)] = text


def _run(given: argparse.Namespace) -> None:
    page = given.report_file and _writable(given.report_file)
    _set_options(given, "bundle", "strict", "verify", "compile")
    if given.as_cuda:
        choice = given.device or torch_devices.cuda_choice() or torch_devices.ALL_GPUS
        _or_refusal(torch_devices.run_as_cuda, choice)
    else:
        _or_refusal(eb.set_backend, given.device or _default_device(), process_wide=True)
    if given.report or page:
        atexit.register(_end_report, eb.report().__enter__(), os.getpid(), page)
    # At exit, since Python first waits for the threads and processes that the script left running.
    atexit.register(_summarise, reports.start_collecting(), os.getpid(), given.stats)
    script.execute(given.script, given.arguments, is_module=given.is_module)


def _end_report(report: Report, process: int, page: Path | None) -> None:
    if process != os.getpid():
        return
    report.__exit__(SystemExit)  # nothing will read what is still pending
    print(f"\n{report}", file=sys.stderr)
    if page is not None:
        try:
            report.save(page)
        except OSError as error:
            print(f"eagerbackend: the report was not saved: {error}", file=sys.stderr)


def _compare(given: argparse.Namespace) -> None:
    _set_options(given, "compile")
    device = str(_or_refusal(registry.resolve, given.device))
    if not compare.compare(given.script, given.arguments, is_module=given.is_module, device=device):
        sys.exit(1)


def _summarise(folder: Path, process: int, with_stats: bool) -> None:
    if process != os.getpid():
        return
    has_seen_ops, total = reports.collect(folder)
    if with_stats:
        print(total, file=sys.stderr)
    if not has_seen_ops:
        print("eagerbackend: warning: no torch op was seen on the backend", file=sys.stderr)


def _bundle(given: argparse.Namespace) -> None:
    output = _writable(given.output or Path(f"{Path(given.script).stem}.{given.target}.ebundle"))
    device = _or_refusal(BundlingDevice, given.target)
    registry.substitute(device)
    eb.configure(bundle=None, fast_path=False)  # the bundle must serve a machine without it
    eb.set_backend(None, process_wide=True)  # a child's kernels could not be recorded
    eb.set_backend(device)
    inheritance.offer_to_threads(device)
    try:
        script.execute(given.script, given.arguments, is_module=given.is_module)
    except SystemExit as stop:
        if stop.code:
            raise
    eb.synchronize()
    assert device.collected is not None
    try:
        futures = kernel_cache.request(device.collected, device.target)
        binaries = {kernel: future.result() for kernel, future in futures.items()}
        bundle.write(output, device.target, binaries)
    except (CompileError, OSError) as error:
        raise _Refusal(f"no bundle was written: {error}") from None
    size = output.stat().st_size
    print(f"{output}: {len(binaries)} kernels for {given.target}, {size:,} bytes", file=sys.stderr)


def _print_versions() -> None:
    for name in ("eagerbackend", "torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime"):
        print(f"{name} {disk_cache.installed_version(name) or 'is not installed'}")
    _print_fast_path()
    print()


def _print_fast_path() -> None:
    built = extension.binary_path() if extension.is_built() else "not built yet"
    print(f"C++ fast path: {system.NO_BUILDS or built}")


def _print_device(device: Device) -> None:
    print(f"{device}: {device.name}, target {device.target.arch}")
    if device.target.is_gpu:
        memory = eb.memory_info(device)
        used, total = (
            "unknown" if n is None else f"{n >> 20} MiB"
            for n in (memory.driver_used, memory.driver_total)
        )
        print(f"  {'hardware' if device.is_hardware else 'software'}; memory: {used} of {total}")
        print(f"  optional features: {', '.join(device.target.features) or 'none'}")
        units = ("{} {}x{}x{}".format(*unit) for unit in device.target.matrix_units)
        size = device.target.subgroup_size or "none"
        print(f"  subgroups: {size}; matrix units: {', '.join(units) or 'none'}")


def _info(given: argparse.Namespace) -> None:
    _print_versions()
    for device in eb.devices():
        _print_device(device)
    for problem in registry.survey_gpus()[1]:
        print(f"not available, {problem}")


def _check_device(given: argparse.Namespace) -> None:
    chosen = given.device or next((d for d in eb.devices() if d.is_hardware), "cpu")
    device = _or_refusal(registry.resolve, chosen)
    _print_versions()
    _print_device(device)
    failures = 0
    for line, is_well in check.agreements(device):
        print(f"  {line}", flush=True)
        failures += not is_well
    for line in check.rates(device):
        print(f"  {line}")
    if failures:
        sys.exit(f"eagerbackend: {failures} of the checks failed on {device}")


def _warmup(given: argparse.Namespace) -> None:
    device = _or_refusal(registry.resolve, given.device)
    folder = options.current.cache_dir
    try:
        with contextlib.ExitStack() as builds, eb.configure(fast_path=False):
            for part in () if system.NO_BUILDS else (extension.MATCHER, device_type.PART):
                builds.enter_context(extension.building(part))
            warmup.compile_common_kernels(device)
            kept = len(disk_cache.entries(folder))
            print(f"Kernels for {device}: {eb.stats().compiles} compiled, {kept} in {folder}")
    except extension.BuildError as error:
        raise _Refusal(f"the C++ fast path was not built: {error}") from None
    _print_fast_path()


def _cache(given: argparse.Namespace) -> None:
    folder = options.current.cache_dir
    if given.action == "clear":
        disk_cache.evict(folder, 0)
    entries = disk_cache.entries(folder)
    size = sum(status.st_size for _, status in entries)
    print(f"{folder}: {len(entries)} kernels, {size:,} of at most {disk_cache.SIZE_LIMIT:,} bytes")


def main() -> int:
    given = _parser().parse_args()
    if given.command not in (_run, _bundle) and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit its encoding
    try:
        if "script" in given and not given.is_module and not os.path.exists(given.script):
            raise _Refusal(f"there is no script {given.script}")
        given.command(given)
    except _Refusal as refusal:
        print(f"eagerbackend: {refusal}", file=sys.stderr)
        return 2
    return 0
