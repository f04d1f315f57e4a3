"""Runs the databases in worker processes, so that a crash is a finding and not the end.

Results are kept in a file for each entry; a second run resumes with those that are from the same
code and machine.
"""

import argparse
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import provenance
from tests.conformance import check, databases, report

HARNESS = "tests/conformance"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("entries", nargs="*", help="only these, whether done or not")
    parser.add_argument(
        "--databases", nargs="+", choices=databases.NAMES, default=list(databases.NAMES)
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--dtypes", nargs="+", help="such as float32; default: all")
    parser.add_argument(
        "--keep", action="store_true", help="resume with stale results too; no table is written"
    )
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
    setting = provenance.setting(arguments.device, HARNESS)
    torch.set_num_threads(1)
    gc.freeze()  # the databases are many objects, which each full collection would walk
    replies, dtypes = os.fdopen(os.dup(1), "w"), arguments.dtypes
    os.dup2(2, 1)
    for name in map(str.strip, sys.stdin):
        result = check.check_entry(
            name, arguments.device, dtypes and [getattr(torch, d) for d in dtypes]
        )
        provenance.save(results_folder(arguments) / f"{name}.json", result, setting)
        print(file=replies, flush=True)


def supervise(names, folder, setting):
    command = [sys.executable, "-m", "tests.conformance", "--worker", *sys.argv[1:]]
    worker = None
    for name in names:
        worker = worker or subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        print(name, file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            crash = {"trials": 0, "fallbacks": [], "kernels": False, "library": False, "known": {}}
            crash["wrong"] = [f"the process ended with status {worker.wait()}"]
            provenance.save(folder / f"{name}.json", {"any dtype": crash}, setting)
            worker = None
    if worker:
        worker.communicate()


def main():
    arguments = parse_arguments()
    if arguments.worker:
        return work(arguments)
    folder, setting = results_folder(arguments), provenance.setting(arguments.device, HARNESS)
    folder.mkdir(parents=True, exist_ok=True)
    chosen = arguments.entries or [n for d in arguments.databases for n in databases.NAMES[d]]
    paths = {name: folder / f"{name}.json" for name in chosen}

    def stale():
        reasons = {name: provenance.why_stale(path, setting) for name, path in paths.items()}
        return {name: why for name, why in reasons.items() if why}

    missing = [name for name in stale() if not (arguments.keep and provenance.load(paths[name])[1])]
    names = iter(arguments.entries or reversed(missing))  # the slow ones start first
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda _: supervise(names, folder, setting), range(arguments.jobs)))
    results = {name: provenance.load(path)[0] for name, path in paths.items()}
    print(report.summary(results))
    setting = provenance.setting(arguments.device, HARNESS)  # the code may have changed meanwhile
    if old := stale():
        name, why = next(iter(old.items()))
        print(f"\n{len(old)} of these results are stale, such as that of {name}: {why}.")
    if arguments.write_table and (old or arguments.entries):
        print("The manual's table was not written: it takes all entries, and none that is stale.")
    elif arguments.write_table:
        report.write_table(results, arguments.device, arguments.dtypes, arguments.databases)
    return any(report.status(result) == "wrong" for result in results.values())


sys.exit(main())
