"""Faults in the kernel cache on disk. None of them may change a result."""

import errno
import importlib.util
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from eagerbackend._compiler import disk_cache
from tests.support import run_python

PROGRAM = """
x = eb.Tensor(torch.ones(2))
print((x * 3).tolist(), (x - 3).abs().tolist(), eb.stats().compiles)
"""
RESULT = "[3.0, 3.0] [2.0, 2.0]"


def compiles(cache, before=""):
    result, _, count = run_python(
        code=before + PROGRAM, EAGERBACKEND_CACHE_DIR=cache
    ).stdout.rpartition(" ")
    assert result == RESULT
    return int(count)


@pytest.mark.long
def test_six_processes_fill_it_at_once(tmp_path):
    cache = tmp_path / "new/cache"
    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(compiles, [cache] * 6)) == 2
    assert compiles(cache) == 0
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


@pytest.mark.long
def test_a_writer_that_is_killed_half_way(tmp_path):
    killer = """
import os
def die(partial, final):
    os.truncate(partial, 100)
    os.kill(os.getpid(), 9)
os.replace = die
"""
    done = run_python(code=killer + PROGRAM, check=False, EAGERBACKEND_CACHE_DIR=tmp_path)
    (partial,) = tmp_path.iterdir()
    assert done.returncode == -9
    os.utime(partial, (0, 0))
    assert compiles(tmp_path) == 2 and not partial.exists()


@pytest.mark.long
def test_damaged_entries_are_compiled_again(tmp_path):
    compiles(tmp_path)
    flipped, truncated = tmp_path.iterdir()
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    os.truncate(truncated, truncated.stat().st_size - 1)
    assert [compiles(tmp_path), compiles(tmp_path)] == [2, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "from eagerbackend._compiler import disk_cache\ndisk_cache.code_version = lambda: 'old'",
        "import importlib.metadata\nimportlib.metadata.version = lambda name: '0.1'",
        "cpu = eb.parallel.get_device('cpu')\ncpu.target = cpu.target._replace(features=('x',))",
    ],
    ids=["package", "compiler", "processor"],
)
def test_entries_from_elsewhere_are_not_used(change, tmp_path):
    assert [compiles(tmp_path, change), compiles(tmp_path)] == [2, 2]


def test_no_shell_reads_the_names_of_folders(tmp_path):
    """Those of the temporary files, and of the compiler with its linker."""
    (folder := tmp_path / "Юлия's $(files); & more").mkdir()
    (folder / "iree").symlink_to(importlib.util.find_spec("iree").submodule_search_locations[0])
    start = f"import sys; sys.path.insert(0, {str(folder)!r}); eb.configure(strict=True)\n"
    done = run_python(code=start + PROGRAM, TMPDIR=folder, EAGERBACKEND_CACHE_DIR=folder)
    assert not done.stderr and disk_cache.has_entries(folder)


def test_an_entry_under_another_name_or_owner_is_not_used(tmp_path, monkeypatch):
    disk_cache.write(tmp_path, "a", b"code")
    (tmp_path / "b.ebkernel").write_bytes((tmp_path / "a.ebkernel").read_bytes())
    assert [disk_cache.read(tmp_path, key) for key in "ab"] == [b"code", None]
    monkeypatch.setattr(os, "geteuid", lambda me=os.geteuid(): me + 1)  # noqa: B008
    assert disk_cache.read(tmp_path, "a") is None


def test_a_cache_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    done = run_python(code=PROGRAM, EAGERBACKEND_CACHE_DIR=tmp_path / "file/cache")
    assert (done.stdout, done.stderr.count("cannot be saved in /")) == (f"{RESULT} 2\n", 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_full_or_read_only_disk_warns_once_and_keeps_nothing(code, tmp_path):
    failing = f"""
import os
from eagerbackend._compiler import disk_cache
def fail(descriptor, mode):
    os.write(descriptor, b"half")
    os.close(descriptor)
    raise OSError({code}, os.strerror({code}))
disk_cache.open = fail
"""
    done = run_python(code=failing + PROGRAM, EAGERBACKEND_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr.count(os.strerror(code))) == (f"{RESULT} 2\n", 1)
    assert not list(tmp_path.iterdir())


def test_the_least_recently_used_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "SIZE_LIMIT", 3500)
    monkeypatch.setattr(disk_cache, "_WRITES_BETWEEN_SWEEPS", 1)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("abc"):
        disk_cache.write(tmp_path, key, bytes(1000))
        os.utime(tmp_path / f"{key}.ebkernel", (age, age))
    disk_cache.read(tmp_path, "a")
    disk_cache.write(tmp_path, "d", bytes(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]
