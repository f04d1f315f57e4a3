"""The command, and kernel bundles."""

import json
import zipfile

import pytest

import eagerbackend as eb
from eagerbackend._compiler import extension
from tests.support import require_device, run_python

SCRIPT = """
import sys, torch
x = torch.ones(4, 30, dtype=torch.int64) * 7
y = (x // (x - 5)).float().softmax(1).sum(0)
print(round(y[0].item(), 4), sys.argv[1:])
if "more" in sys.argv:
    print(y.cos()[0].item() > 0)
sys.exit(3 * ("fail" in sys.argv))
"""
# Stands in for an installation that has neither compiler.
NO_COMPILERS = """
import sys, importlib.metadata as metadata
from eagerbackend._cli import main
version = metadata.version
metadata.version = lambda name: version("absent" if "mlir" in name or "compiler" in name else name)
sys.modules["torch_mlir"] = sys.modules["iree.compiler"] = None
sys.exit(main())
"""


def command(*arguments, **more):
    return run_python("-m", "eagerbackend", *arguments, **more)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "script.py"
    path.write_text(SCRIPT)
    return path


def make_bundle(script, target):
    command("bundle", "--target", target, "-o", path := script.with_suffix(f".{target}"), script)
    return path


@pytest.fixture(scope="module")
def cuda_bundle(script):
    return make_bundle(script, "sm_70")


def test_run_keeps_arguments_and_exit_status(script):
    done = command("run", "--stats", "--strict", script, "fail", "--stats", check=False)
    assert (done.returncode, done.stdout) == (3, "0.1333 ['fail', '--stats']\n")
    assert "compiled ops" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["run", "--device", "tpu"], "cpu:0"), (["bundle", "--target", "tpu"], "sm_80")],
)
def test_bad_arguments(arguments, cause, script):
    done = command(*arguments, script, check=False)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_run_gives_a_script_what_python_gives_it(tmp_path, monkeypatch):
    (tmp_path / "where.py").write_text(
        "import atexit, sys\n"
        "print(__file__, sys.argv, sys.path[0])\n"
        "atexit.register(lambda: print(sys.modules[__name__].atexit.__name__))"
    )
    monkeypatch.chdir(tmp_path)
    ours = run_python("-m", "eagerbackend", "run", "where.py", "--stats").stdout
    assert ours == run_python("where.py", "--stats").stdout


def test_cache_clears_only_its_own_entries(tmp_path):
    for name in ("a.ebkernel", "notes.txt"):
        (tmp_path / name).write_text("x")
    assert "0 kernels" in command("cache", "clear", EAGERBACKEND_CACHE_DIR=tmp_path).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.long
def test_warmup_builds_the_module_or_says_why_not(tmp_path):
    done = command("warmup", check=False, CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=tmp_path)
    assert done.returncode == 2 and "no-such-compiler" in done.stderr
    if extension.is_built():
        assert str(extension.binary_path()) in command("warmup").stdout


def test_info_names_versions_and_devices():
    text = command("info").stdout
    assert "iree-base-runtime 3." in text and "cpu:0" in text and "cuda" in text


@pytest.mark.parametrize(("target", "device"), [("x86-64-v2", "cpu"), ("vulkan", "vulkan")])
def test_a_bundle_serves_a_machine_without_compilers(target, device, script, tmp_path):
    run = ["-c", NO_COMPILERS, "run", "--device", require_device(device), "--stats"]
    run += ["--bundle", make_bundle(script, target)]
    done = run_python(*run, script, "more", EAGERBACKEND_CACHE_DIR=tmp_path)
    assert done.stdout == "0.1333 ['more']\nTrue\n"
    (fallback,) = [line for line in done.stderr.splitlines() if "aten." in line]
    assert "aten.cos" in fallback and "not in the bundle" in fallback


def test_a_bundle_for_another_target_is_refused(cuda_bundle):
    with eb.configure(bundle=cuda_bundle), pytest.raises(eb.DeviceError, match=r"sm_70.*another"):
        eb.set_backend("cpu")


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 2}, "format version 2"), ({"runtime": "2.9"}, "version 2.9")]
)
def test_a_bundle_of_another_version_is_refused(change, cause, cuda_bundle, tmp_path):
    with zipfile.ZipFile(cuda_bundle) as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | change) if "." in name else data)
    with pytest.raises(ValueError, match=cause):
        eb.configure(bundle=tmp_path / "new")


def test_a_damaged_bundle_is_refused(cuda_bundle, tmp_path):
    data, path = cuda_bundle.read_bytes(), tmp_path / "damaged"
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in (90, len(data) // 2)]
    for damaged in (b"", data[:-30], *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            eb.configure(bundle=path)


@pytest.mark.long
def test_check_reports_parity_and_speed(device):
    report = command("check", "--device", device, timeout=900).stdout
    assert report.count(": agrees") == 10
    assert all(unit in report for unit in ("GB/s", "GFLOP/s", " us"))


@pytest.mark.long
def test_check_names_what_is_wrong():
    code = """
        import sys
        from eagerbackend import _cli
        _cli.check._PROGRAMS = {"noise": (lambda x: x + torch.rand(3), [(3,)])}
        sys.argv[1:] = ["check", "--device", "cpu"]
        _cli.main()
    """
    done = run_python(code=code, check=False)
    assert done.returncode == 1
    assert "noise: FAILED: Tensor-likes are not close" in done.stdout
    assert "unknown device" in command("check", "--device", "tpu", check=False).stderr
