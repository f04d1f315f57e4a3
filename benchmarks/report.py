"""Results as Markdown tables and as a plot."""

import statistics

COLUMNS = {
    "fused": "Ours, speed-up",
    "unfused": "`fuse=False`",
    "inductor": "Inductor",
    "stock fused": "Ours, stock allocator",
}
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ABSENT = "not installed"
LINEAR_RATES = ("rate", "peak"), ("reading", "bandwidth")
_PANELS = {"models": "Models", "arrays": "Array programs", "programs": "Everyday programs"}
PLOTTED = *_PANELS, "kernels"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def add_second_figure(results, stock):
    """Puts the times under the stock allocator beside those of each race in `results`."""
    if isinstance(results, list):
        for row, other in zip(results, stock, strict=True):
            add_second_figure(row["times"], other["times"])
    elif "native" in results:
        results |= {f"stock {name}": stock[name] for name in ("native", "fused")}
    else:
        for name in results:
            add_second_figure(results[name], stock[name])


def speed_up(times, name, over=None):
    over = over or ("stock native" if name == "stock fused" else "native")
    return times[over]["seconds"] / times[name]["seconds"]


def duration(time):
    seconds = time["seconds"]
    scale, unit = next(
        (s, u) for s, u in ((1e6, "us"), (1e3, "ms"), (1, "s")) if seconds * s < 999.5
    )
    spread = "(mean)" if time["spread"] is None else f"±{time['spread'] / 2:.0%}"
    return f"{seconds * scale:.3g} {unit} {spread}"


def columns_of(races):
    return [name for name in COLUMNS if any(name in times for times in races)]


def race_header(columns):
    return ["Native", "Ours", *(COLUMNS[name] for name in columns)]


def race_cells(times, columns):
    ratios = [f"{speed_up(times, n):.2f}x" if n in times else "-" for n in columns]
    return [duration(times["native"]), duration(times["fused"]), *ratios]


def mean_cells(races, columns):
    def cell(name):
        ratios = [speed_up(times, name) for times in races if name in times]
        part = f" ({len(ratios)} of {len(races)})" if len(ratios) < len(races) else ""
        return f"**{statistics.geometric_mean(ratios):.2f}x**{part}" if ratios else "-"

    return ["", "", *map(cell, columns)]


def mean_speed_up(rows, name):
    return statistics.geometric_mean(speed_up(row["times"], name) for row in rows)


def kernels(results):
    """Each group at the last size, and the means of all sizes."""
    rows, columns = [], columns_of([row["times"] for row in results])
    for size in dict.fromkeys(row["size"] for row in results):
        own = [row for row in results if row["size"] == size]
        for row in own if size == results[-1]["size"] else ():
            rates = (
                f"{row['bytes_per_second'] / 1e9:.3g} / {row['copy_bytes_per_second'] / 1e9:.3g}"
            )
            rows.append([row["name"], size, *race_cells(row["times"], columns), rates])
        means = mean_cells([row["times"] for row in own], columns)
        rows.append(["**geometric mean**", size, *means, ""])
    return table(["Group", "Elements", *race_header(columns), "GB/s, ours / copy"], rows)


def linear(results):
    rows = [
        [row["rows"], *race_cells(row["times"], ["fused"])]
        + [f"{row[ours] / 1e9:.0f} / {row[limit] / 1e9:.0f}" for ours, limit in LINEAR_RATES]
        for row in results
    ]
    rows.append(
        ["**geometric mean**", *mean_cells([r["times"] for r in results], ["fused"]), "", ""]
    )
    rates = ["GFLOP/s, ours / peak", "GB/s of weights, ours / a sum"]
    return table(["Rows", *race_header(["fused"]), *rates], rows)


def programs(results):
    columns = columns_of(results.values())
    rows = [[name, *race_cells(times, columns)] for name, times in results.items()]
    if len(rows) > 1:
        rows.append(["**geometric mean**", *mean_cells(results.values(), columns)])
    return table(["Program", *race_header(columns)], rows)


def over_faster_peer(times):
    return min((speed_up(times, "fused", peer) for peer in PEERS if peer in times), default=None)


def inference(results):
    def ratios(times):
        own = [speed_up(times, name) if name in times else None for name in ("fused", *PEERS)]
        return [*own, over_faster_peer(times)]

    figures = {name: ratios(times) for name, times in results.items()}
    rows = [
        [name, *race_cells(results[name], []), *(f"{x:.2f}x" if x else ABSENT for x in own)]
        for name, own in figures.items()
    ]
    if len(rows) > 1:
        columns = zip(*figures.values(), strict=True)
        means = (f"**{statistics.geometric_mean(x):.2f}x**" if all(x) else "-" for x in columns)
        rows.append(["**geometric mean**", "", "", *means])
    header = "Model", *race_header(["fused"]), *PEERS.values(), "Ours, over the faster peer"
    return table(header, rows)


def generation(times):
    titles = {"native": "Native, int8", "fused": "Ours, int8", "llama.cpp": "llama.cpp, Q8_0"}
    rows = [
        [
            title,
            duration(times[name]),
            f"{1 / times[name]['seconds']:.0f}",
            f"{speed_up(times, 'fused', name):.2f}x",
        ]
        if name in times
        else [title, ABSENT, "-", "-"]
        for name, title in titles.items()
    ]
    return table(["SmolLM2-135M", "A token", "Tokens a second", "Ours, over it"], rows)


def inference_memory(results):
    rows = []
    for name, own in results.items():
        native, weights = own["native"]["bytes"], own["native"]["weights"]
        sizes = weights, native, own["ours"]["bytes"], native + weights
        rows.append([name, *(f"{size / 1e6:.0f} MB" for size in sizes)])
    return table(["Model", "Weights", "Native", "Ours", "Native, plus the weights"], rows)


def flushes(results):
    def commonest(reasons):
        most = sorted(reasons, key=reasons.get, reverse=True)[:3]
        return ", ".join(f"{reason} ({reasons[reason]:.0f})" for reason in most)

    kinds = "flushes", "launches", "library calls", "fallbacks"
    rows = [
        [
            name,
            *(f"{counts[kind]:.0f}" for kind in kinds),
            commonest(counts["reasons"]),
        ]
        for name, counts in results.items()
    ]
    return table(["One step of", *map(str.capitalize, kinds), "Commonest causes"], rows)


def threads(results):
    rows = [
        [name, *map(duration, times.values()), f"{speed_up(times, 'at once', 'in turn'):.2f}x"]
        for name, times in results.items()
    ]
    return table(["Two one-core jobs", "In turn", "At once", "Speed-up"], rows)


def over_native(results):
    return results["ours"]["bytes"] / results["native"]["bytes"]


def memory(title, unit, scale):
    def render(results):
        sizes = [f"{results[name]['bytes'] / scale:,.0f} {unit}" for name in ("native", "ours")]
        row = [title, *sizes, f"{over_native(results):.2f}x"]
        return table(["Resident memory", "Native", "Ours", "Ours, over native"], [row])

    return render


def shape_memory(results):
    native, ours = results["native"]["levels"], results["ours"]["levels"]
    rows = [[f"{int(n):,}", f"{native[n] / 1e6:.1f} MB", f"{ours[n] / 1e6:.1f} MB"] for n in ours]
    return table(["Shapes seen", "Resident, native", "Resident, ours"], rows)


def cost(result):
    """Our time over native's."""
    return 1 / speed_up(result["times"], "fused")


def mean_cost(results):
    return statistics.geometric_mean(map(cost, results.values()))


def optimizers(results):
    rows = [
        [name, *race_cells(own["times"], []), f"{cost(own):.2f}x"]
        + [f"{own[count]:,}" for count in ("launches", "native calls")]
        for name, own in results.items()
    ]
    counts = "Launches", "Calls of torch's kernels"
    return table(["One step of", *race_header([]), "Ours, over native", *counts], rows)


def host_cost(results):
    rows = []
    for way, programs in results.items():
        for name, own in programs.items():
            counts = f"{own['launches']:,.0f}", f"{own['recorded'] / own['launches']:.0%}"
            rows.append([name, f"`{way}`", *race_cells(own["times"], []), f"{cost(own):.2f}x"])
            rows[-1] += counts
        mean = f"**{mean_cost(programs):.2f}x**"
        rows.append(["**geometric mean**", f"`{way}`", "", "", mean, "", ""])
    figures = "Ours, over native", "Launches", "Recorded anew"
    return table(["Program", "Placed by", *race_header([]), *figures], rows)


def gpu_counts(results):
    def cells(count):
        share = count.get("on units", 0) / count["arithmetic"]
        moved, arithmetic = f"{count['bytes'] / 1e6:,.0f} MB", count["arithmetic"] / 1e9
        return count["launches"], moved, f"{arithmetic:,.2f} G", f"{share:.1%}"

    rows = [[work, name, *cells(n)] for work, own in results.items() for name, n in own.items()]
    return table(["Work", "Target", "Launches", "Moved", "Operations", "On matrix units"], rows)


def card_memory(result):
    used, taken = result["in use"] / 2**20, result["taken"] / 2**20
    row = [f"{used:,.0f} MiB", f"{taken:,.0f} MiB", f"{taken / used:.2f}x"]
    row.append(f"{1.25 * used + 128:,.0f} MiB")
    header = "Peak in use", "Taken from the driver", "Taken, over in use"
    return table([*header, "1.25x the peak, plus 128 MiB"], [row])


def cold_starts(results):
    rows = []
    for name, runs in results.items():
        native, ours = runs["native"]["total"], runs["ours"]["total"]
        rows.append([name, *(f"{seconds:.1f} s" for seconds in (native, ours, 1.25 * native + 5))])
    return table(["Program", "Native", "Ours", "1.25x native, plus 5 s"], rows)


def first_steps(results):
    titles = {"native": "Native", "cold": "Cold cache", "warm": "Warm cache"}
    if all("inductor" in runs for runs in results.values()):
        titles["inductor"] = "Inductor, cold"
    rows = [
        [name, *(f"{runs[kind]['first']:.2f} s" for kind in titles), runs["cold"]["compiles"]]
        + [f"{runs[kind]['peak_bytes'] / 1e6:.0f} MB" for kind in ("native", "warm")]
        for name, runs in results.items()
    ]
    return table(["Program", *titles.values(), "Compiles", "Peak, native", "Peak, ours"], rows)


def per_op(times):
    rows = [
        [name, duration(time), f"{speed_up(times, 'empty mode', name):.2f}x"]
        for name, time in times.items()
    ]
    return table(["A 10x10 op", "Time", "Over the empty mode"], rows)


def growth(results):
    columns = columns_of([row["times"] for row in results])
    rows = [
        [
            f"{row['elements']:,}",
            row["ops"],
            *race_cells(row["times"], columns),
            f"{row['peak_bytes'] / 1e6:.1f} MB",
        ]
        for row in results
    ]
    return table(["Elements", "Ops", *race_header(columns), "Our peak"], rows)


SECTIONS = {
    "models": programs,
    "more_models": programs,
    "inference": inference,
    "quantized": programs,
    "generation": generation,
    "linear": linear,
    "arrays": programs,
    "programs": programs,
    "variety": programs,
    "kernel_random": programs,
    "flushes": flushes,
    "chains": programs,
    "new_shapes": programs,
    "threads": threads,
    "optimizers": optimizers,
    "host_cost": host_cost,
    "card_memory": card_memory,
    "gpu_counts": gpu_counts,
    "inference_memory": inference_memory,
    "training_memory": memory("Growth of the peak, training with changing lengths", "MB", 1e6),
    "tensor_memory": memory("A live four-element tensor", "bytes", 1),
    "shape_memory": shape_memory,
    "kernels": kernels,
    "cold_starts": cold_starts,
    "first_steps": first_steps,
    "per_op": per_op,
    "growth": growth,
}


def summary(results):
    """The headline figure of each section that has one."""
    rows = []
    for section, own in results.items():
        if SECTIONS[section] in (programs, inference):
            ratios = {name: speed_up(times, "fused") for name, times in own.items()}
            slowest = min(ratios, key=ratios.get)
            if len(ratios) > 1:
                mean = statistics.geometric_mean(ratios.values())
                rows.append([f"Speed: {section}, geometric mean of {len(ratios)}", f"{mean:.2f}x"])
            label = f"{section}, the slowest ({slowest})" if len(ratios) > 1 else slowest
            rows.append([f"Speed: {label}", f"{ratios[slowest]:.2f}x"])
            if all(leads := [*map(over_faster_peer, own.values())]):
                mean = statistics.geometric_mean(leads)
                rows.append([f"Speed: {section}, over the faster peer", f"{mean:.2f}x"])
        elif section == "generation" and "llama.cpp" in own:
            lead = speed_up(own, "fused", "llama.cpp")
            rows.append(["Speed: generation with int8 weights, over llama.cpp", f"{lead:.2f}x"])
        elif section == "threads":
            gain = speed_up(own["ours"], "at once", "in turn")
            rows.append(["Speed: two one-core threads, over the same work in turn", f"{gain:.2f}x"])
        elif section == "optimizers":
            slowest = max(own, key=lambda name: cost(own[name]))
            rows.append(
                [f"Time: optimizers, the slowest ({slowest})", f"{cost(own[slowest]):.2f}x"]
            )
        elif section == "host_cost":
            rows += [[f"Time: a GPU's host, {way}", f"{mean_cost(own[way]):.2f}x"] for way in own]
        elif section == "training_memory":
            rows.append(["Memory: growth of the peak in training", f"{over_native(own):.2f}x"])
        elif section == "tensor_memory":
            rows.append(["Memory: a live four-element tensor", f"{over_native(own):.2f}x"])
        elif section == "shape_memory":
            levels = list(own["ours"]["levels"].values())
            rise = (levels[-1] - levels[len(levels) // 2 - 1]) / 1e6
            rows.append(["Memory: over the second half of the new shapes", f"{rise:+.1f} MB"])
    return table(["Measure", "Ours; a ratio is to native eager"], rows)


def plot(results, path):
    panels = {title: results[section] for section, title in _PANELS.items() if section in results}
    if "kernels" in results:
        size = results["kernels"][-1]["size"]
        largest = {row["name"]: row["times"] for row in results["kernels"] if row["size"] == size}
        panels[f"Kernel groups, {size} elements"] = largest
    if not panels:
        return
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    height = (len(panels) + 1) // 2
    figure, legend = plt.figure(figsize=(10, 3.5 * height), layout="constrained"), {}
    for place, (title, races) in enumerate(panels.items(), 1):
        axis = figure.add_subplot(height, min(len(panels), 2), place)
        shown = {"fused": "eagerbackend", "inductor": "torch.compile"}
        for shift, (name, label) in enumerate(shown.items()):
            bars = {i: speed_up(t, name) for i, t in enumerate(races.values()) if name in t}
            if bars:
                legend[label] = axis.barh([i + 0.4 * shift for i in bars], bars.values(), 0.4)
                axis.bar_label(legend[label], fmt="%.2fx", fontsize=8, padding=2)
        axis.set_yticks([i + 0.2 for i in range(len(races))], races)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="speed-up over native eager", xmargin=0.12)
        axis.invert_yaxis()
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=2)
    figure.savefig(path, metadata={"Date": None})
