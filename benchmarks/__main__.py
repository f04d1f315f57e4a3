"""Runs the benchmarks, each section in a new process. Writes JSON, Markdown tables and a plot."""

import argparse
import functools
import sys
from pathlib import Path

import torch

from benchmarks import (
    card,
    fresh,
    gpu_counts,
    kernels,
    linear,
    manual,
    memory,
    optimizers,
    overhead,
    programs,
    provenance,
    report,
    serving,
    starts,
)
from benchmarks.measure import Unavailable
from eagerbackend import DeviceError

MANUAL = Path(__file__).parent.parent / "docs"
RACES = {
    "models": programs.MODELS,
    "more_models": programs.MORE_MODELS,
    "quantized": programs.QUANTIZED,
    "arrays": programs.ARRAYS,
    "programs": programs.MAIN,
    "variety": programs.VARIETY,
}
PROGRAMS_OF = RACES | {"flushes": programs.TRAINING}
PROGRAMS_OF |= dict.fromkeys(("cold_starts", "first_steps"), programs.MODELS)
PROGRAMS_OF |= dict.fromkeys(("inference", "inference_memory"), serving.MODELS)
PROGRAMS = [*programs.ALL, *serving.MODELS]
OVERHEADS = {
    name: getattr(overhead, name)
    for name in ("chains", "new_shapes", "threads", "per_op", "growth")
}
MEMORY = {
    "training_memory": memory.training,
    "tensor_memory": memory.tensors,
    "shape_memory": memory.shapes,
}
ON_THE_CARD = {"host_cost": card.host_cost, "card_memory": card.memory}
ON_THE_CARD["gpu_counts"] = functools.partial(fresh.call, gpu_counts.run)
WITH_SECOND_FIGURE = {*RACES, "kernel_random", "kernels", "chains", "new_shapes", "growth"}
WITH_SECOND_FIGURE.remove("quantized")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def add_list(flag, choices, text, default=None):
        text = f"{text}. From: {', '.join(choices)}"
        parser.add_argument(
            flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text
        )

    add_list("--sections", report.SECTIONS, "default: all, or those that time the --programs")
    add_list("--programs", PROGRAMS, "default: all")
    add_list("--sizes", kernels.SIDES, "of the kernel groups", list(kernels.SIDES))
    add_list(
        "--inductor",
        ["none", "all", "kernels", *RACES],
        "where torch.compile takes part, by default models, arrays and kernels. On whole programs "
        "it compiles for minutes",
        ["models", "arrays", "kernels"],
    )
    parser.add_argument(
        "--allocator",
        choices=["both", *fresh.ALLOCATORS],
        default="both",
        help="both: one that keeps freed memory, and the stock one as a second figure. "
        "Memory and first steps are always measured with the stock one",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--report", action="store_true", help="only report what is in --out")
    parser.add_argument(
        "--write-tables",
        action="store_true",
        help="put into the manual the whole sections in --out that are from this code and machine",
    )
    given = parser.parse_args()
    if given.sections is None and given.programs:
        given.sections = [name for name in (*RACES, "inference") if chosen_programs(name, given)]
    for section in given.sections or ():
        if section in PROGRAMS_OF and not chosen_programs(section, given):
            parser.error(f"{section} has only these programs: {', '.join(PROGRAMS_OF[section])}")
    return given


def chosen_programs(section, given):
    return [name for name in PROGRAMS_OF[section] if name in (given.programs or PROGRAMS)]


def job(section, given, with_rivals):
    """A function and its arguments. The rivals are torch.compile and `fuse=False`."""
    inductor = with_rivals and bool({section, "all"} & {*given.inductor})
    if section in RACES:
        unfused = with_rivals and section in ("programs", "variety")
        names = chosen_programs(section, given)
        return programs.steady_states, given.device, names, inductor, unfused
    if section == "kernels":
        return kernels.run, given.device, given.sizes, inductor, with_rivals
    if section == "inference":
        return serving.beside_peers, given.device, chosen_programs(section, given)
    if section == "generation":
        return serving.generation, given.device
    if section == "linear":
        return linear.run, given.device
    if section == "optimizers":
        return optimizers.run, given.device
    if section == "kernel_random":
        return programs.kernel_random, given.device
    if section == "flushes":
        return programs.flushes, given.device, chosen_programs(section, given)
    return OVERHEADS[section], given.device


def measure(section, given):
    if section in MEMORY:
        return MEMORY[section](given.device)
    if section == "inference_memory":
        return serving.memory(given.device, chosen_programs(section, given))
    if section in ON_THE_CARD:
        return ON_THE_CARD[section]()
    if section == "cold_starts":
        return starts.with_nothing_built(given.device, chosen_programs(section, given))
    if section == "first_steps":
        inductor = bool({"models", "all"} & {*given.inductor})
        return starts.first_steps(given.device, chosen_programs(section, given), inductor)
    allocator = "stock" if given.allocator == "stock" else "keeping"
    results = fresh.call(*job(section, given, with_rivals=True), allocator=allocator)
    if given.allocator == "both" and section in WITH_SECOND_FIGURE:
        report.add_second_figure(results, fresh.call(*job(section, given, with_rivals=False)))
    return results


def extent(section, given):
    """Whether it is measured as the manual shows it: with all of its rows and both allocators."""
    lacks = section in PROGRAMS_OF and chosen_programs(section, given) != [*PROGRAMS_OF[section]]
    lacks |= section == "kernels" and given.sizes != list(kernels.SIDES)
    has_own_allocator = section in (*MEMORY, *ON_THE_CARD, "cold_starts", "first_steps")
    has_own_allocator |= section == "inference_memory"
    lacks |= given.allocator != "both" and not has_own_allocator
    return "part" if lacks else "whole"


def newest_setting(folder):
    paths = sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime)
    setting = next(filter(None, (provenance.load(path)[1] for path in paths)), None)
    if setting is None:
        sys.exit(f"{folder} has no results")
    return {name: value for name, value in setting.items() if name != "extent"}


def show(section, result, folder):
    text = report.SECTIONS[section](result)
    print(f"## {section}\n\n{text}", flush=True)
    (folder / f"{section}.md").write_text(text)


def main():
    given = parse_arguments()
    sections = given.sections or report.SECTIONS
    if given.report:
        results, left_out = manual.results_in(given.out, sections, newest_setting(given.out))
        for section, result in results.items():
            show(section, result, given.out)
        print(*manual.explained(left_out), sep="\n")
    else:
        results = {}
        setting = f"{provenance.machine()}, torch {torch.__version__}"
        print(f"{given.device}, {setting}, allocator: {given.allocator}\n", flush=True)
        given.out.mkdir(parents=True, exist_ok=True)
        for section in sections:
            own = provenance.setting(given.device, "benchmarks") | {
                "extent": extent(section, given)
            }
            try:
                results[section] = measure(section, given)
            except Unavailable as why:
                print(f"## {section}\n\nLeft out, as {why}\n", flush=True)
                continue
            provenance.save(given.out / f"{section}.json", results[section], own)
            show(section, results[section], given.out)
    if len(results) > 1:
        print(f"## summary\n\n{report.summary(results)}")
        (given.out / "summary.md").write_text(report.summary(results))
        report.plot(results, given.out / "speed.svg")
    if given.write_tables:
        setting = provenance.setting(given.device, "benchmarks")
        print(*manual.write(given.out, setting, MANUAL), sep="\n")


try:
    main()
except manual.Refusal as refusal:
    sys.exit(f"No table was written: {refusal}")
except DeviceError as error:
    sys.exit(str(error))
