"""Runs the databases in worker processes, so that a crash is a finding and not the end.

Results are kept in a file for each entry; a second run resumes, unless the package has changed.
"""

import argparse
import gc
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import eagerbackend
from tests.conformance import check, databases, report


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("entries", nargs="*", help="only these, whether done or not")
    parser.add_argument(
        "--databases", nargs="+", choices=databases.NAMES, default=list(databases.NAMES)
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--dtypes", nargs="+", help="such as float32; default: all")
    parser.add_argument("--keep", action="store_true", help="resume even if the package changed")
    parser.add_argument("--write-table", action="store_true", help="rewrite the manual's table")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.entries if name not in databases.ENTRIES]:
        parser.error(f"no such entry: {unknown[0]}. Names are like add, nn.Linear and optim.Adam")
    return arguments


def results_folder(arguments):
    return Path("build/conformance", "-".join([arguments.device, *(arguments.dtypes or ())]))


def work(arguments):
    """Check each entry that is named on standard input, and acknowledge it."""
    torch.set_num_threads(1)
    gc.freeze()  # the databases are many objects, which each full collection would walk
    replies, dtypes = os.fdopen(os.dup(1), "w"), arguments.dtypes
    os.dup2(2, 1)
    for name in map(str.strip, sys.stdin):
        result = check.check_entry(
            name, arguments.device, dtypes and [getattr(torch, d) for d in dtypes]
        )
        (results_folder(arguments) / f"{name}.json").write_text(json.dumps(result))
        print(file=replies, flush=True)


def supervise(names, folder):
    command = [sys.executable, "-m", "tests.conformance", "--worker", *sys.argv[1:]]
    worker = None
    for name in names:
        worker = worker or subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        print(name, file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            crash = {"trials": 0, "fallbacks": [], "kernels": False, "library": False, "known": {}}
            crash["wrong"] = [f"the process ended with status {worker.wait()}"]
            (folder / f"{name}.json").write_text(json.dumps({"any dtype": crash}))
            worker = None
    if worker:
        worker.communicate()


def forget_stale_results(folder, keep):
    roots = Path(eagerbackend.__file__).parent, Path(__file__).parent
    sources = sorted(path for root in roots for path in root.rglob("*.py"))
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    stamp = folder / "version"
    if not keep and stamp.exists() and stamp.read_text() != version:
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(version)


def main():
    arguments = parse_arguments()
    if arguments.worker:
        return work(arguments)
    folder = results_folder(arguments)
    forget_stale_results(folder, arguments.keep or arguments.entries)
    chosen = arguments.entries or [n for d in arguments.databases for n in databases.NAMES[d]]
    missing = [name for name in chosen if not (folder / f"{name}.json").exists()]
    names = iter(arguments.entries or reversed(missing))  # the slow ones start first
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(supervise, [names] * arguments.jobs, [folder] * arguments.jobs))
    results = {name: json.loads((folder / f"{name}.json").read_text()) for name in chosen}
    print(report.summary(results))
    if arguments.write_table and not arguments.entries:
        report.write_table(results, arguments.device, arguments.dtypes, arguments.databases)
    return any(report.status(result) == "wrong" for result in results.values())


sys.exit(main())
