"""Runs the benchmarks, and writes JSON, Markdown tables and a plot."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import kernels, overhead, programs, report

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--sections", nargs="+", choices=report.SECTIONS, default=list(report.SECTIONS))
parser.add_argument("--device", default="cpu")
parser.add_argument("--sizes", nargs="+", choices=kernels.SIDES, default=list(kernels.SIDES))
parser.add_argument("--programs", nargs="+", choices=programs.MAIN, default=list(programs.MAIN))
parser.add_argument(
    "--inductor",
    choices=("none", "kernels", "all"),
    default="kernels",
    help="where torch.compile takes part; on whole programs it compiles for many minutes",
)
parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
arguments = parser.parse_args()
device, inductor = arguments.device, arguments.inductor

MEASUREMENTS = {
    "kernels": lambda: kernels.run(device, arguments.sizes, inductor != "none"),
    "programs": lambda: {
        name: programs.steady_state(name, device, inductor == "all") for name in arguments.programs
    },
    "variety": lambda: {
        name: programs.steady_state(name, device, inductor == "all") for name in programs.VARIETY
    },
    "first_steps": lambda: {
        name: programs.first_steps(name, device) for name in arguments.programs
    },
    "per_op": lambda: overhead.per_op(device),
    "growth": lambda: overhead.growth(device),
}

print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
arguments.out.mkdir(parents=True, exist_ok=True)
results = {}
for section in arguments.sections:
    results[section] = MEASUREMENTS[section]()
    text = report.SECTIONS[section](results[section])
    print(text, flush=True)
    (arguments.out / f"{section}.json").write_text(json.dumps(results[section], indent=1))
    (arguments.out / f"{section}.md").write_text(text)
if {"kernels", "programs"} <= results.keys():
    report.plot(results, arguments.out / "speed.svg")
