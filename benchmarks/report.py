"""Results as Markdown tables and as a plot."""

import statistics

CONTESTANTS = ("fused", "unfused", "inductor")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def speed_up(times, name, over="native"):
    return times[over]["seconds"] / times[name]["seconds"]


def duration(time):
    seconds = time["seconds"]
    scale, unit = next(
        (s, u) for s, u in ((1e6, "us"), (1e3, "ms"), (1, "s")) if seconds * s < 999.5
    )
    return f"{seconds * scale:.3g} {unit} ±{time['spread'] / 2:.0%}"


def race_cells(times):
    ratios = [f"{speed_up(times, n):.2f}x" if n in times else "-" for n in CONTESTANTS]
    return [duration(times["native"]), duration(times["fused"]), *ratios]


RACE_HEADER = ["Native", "Ours", "Ours, speed-up", "`fuse=False`", "Inductor"]


def mean_speed_up(rows, name):
    return statistics.geometric_mean(speed_up(row["times"], name) for row in rows)


def kernels(results):
    rows = []
    for size in dict.fromkeys(row["size"] for row in results):
        own = [row for row in results if row["size"] == size]
        for row in own:
            rates = (
                f"{row['bytes_per_second'] / 1e9:.3g} / {row['copy_bytes_per_second'] / 1e9:.3g}"
            )
            rows.append([row["name"], size, *race_cells(row["times"]), rates])
        means = [
            f"**{mean_speed_up(own, n):.2f}x**" if n in own[0]["times"] else "-"
            for n in CONTESTANTS
        ]
        rows.append(["**geometric mean**", size, "", "", *means, ""])
    return table(["Group", "Elements", *RACE_HEADER, "GB/s, ours / copy"], rows)


def programs(results):
    return table(["Program", *RACE_HEADER], [[n, *race_cells(t)] for n, t in results.items()])


def first_steps(results):
    kinds = ("native", "cold", "background", "warm")
    rows = [
        [name, *(f"{runs[kind]['seconds']:.2f} s" for kind in kinds), runs["cold"]["compiles"]]
        + [f"{runs[kind]['peak_bytes'] / 1e6:.0f} MB" for kind in ("native", "warm")]
        for name, runs in results.items()
    ]
    header = ["Program", "Native", "Cold cache", "Cold, background", "Warm cache", "Compiles"]
    return table([*header, "Peak, native", "Peak, ours"], rows)


def per_op(times):
    rows = [
        [name, duration(time), f"{speed_up(times, 'empty mode', name):.2f}x"]
        for name, time in times.items()
    ]
    return table(["A 10x10 op", "Time", "Over the empty mode"], rows)


def growth(results):
    rows = [
        [
            f"{row['elements']:,}",
            row["ops"],
            *race_cells(row["times"])[:3],
            f"{row['peak_bytes'] / 1e6:.1f} MB",
        ]
        for row in results
    ]
    return table(["Elements", "Ops", *RACE_HEADER[:3], "Our peak"], rows)


SECTIONS = {
    "kernels": kernels,
    "programs": programs,
    "variety": programs,
    "first_steps": first_steps,
    "per_op": per_op,
    "growth": growth,
}


def plot(results, path):
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    largest = [r for r in results["kernels"] if r["size"] == results["kernels"][-1]["size"]]
    panels = {
        f"Kernel groups, {largest[0]['size']} elements": {r["name"]: r["times"] for r in largest},
        "Programs": results["programs"],
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for axis, (title, races) in zip(axes, panels.items(), strict=True):
        shown = {"fused": "eagerbackend", "inductor": "torch.compile"}
        for shift, (name, label) in enumerate(shown.items()):
            bars = {i: speed_up(t, name) for i, t in enumerate(races.values()) if name in t}
            if not bars:
                continue
            drawn = axis.barh([i + 0.4 * shift for i in bars], bars.values(), 0.4, label=label)
            axis.bar_label(drawn, fmt="%.1fx", fontsize=8, padding=2)
        axis.set_yticks([i + 0.2 for i in range(len(races))], races)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="speed-up over native eager", xmargin=0.12)
        axis.invert_yaxis()
    axes[1].legend()
    figure.savefig(path, metadata={"Date": None})
