"""Puts results into the manual's performance page, if they belong there."""

import re

from benchmarks import provenance, report

_MACHINE = r"(?<=<!-- measured on: ).*(?= -->)"


class Refusal(Exception):
    pass


def results_in(folder, sections, setting):
    """Those that were measured in this setting, and for each of the others, why it is left out."""
    paths = {section: folder / f"{section}.json" for section in sections}
    reasons = {section: provenance.why_stale(path, setting) for section, path in paths.items()}
    results = {s: provenance.load(path)[0] for s, path in paths.items() if not reasons[s]}
    return results, {section: why for section, why in reasons.items() if why}


def explained(left_out):
    return [
        f"Left out, as {reason}: {' '.join(s for s in left_out if left_out[s] == reason)}"
        for reason in dict.fromkeys(left_out.values())
    ]


def write(folder, setting, manual):
    """Replaces the table after each section's marker, such as `<!-- models -->`, and the plot.

    Returns lines that say what was done. Another machine's figures replace all tables or none.
    """
    if setting["device"][0] != "cpu:0":
        raise Refusal(f"the manual's tables are for cpu, and these are for {setting['device'][0]}")
    results, left_out = results_in(folder, report.SECTIONS, setting | {"extent": "whole"})
    page, lines = manual / "performance.md", explained(left_out)
    text = page.read_text()
    (machine,) = re.findall(_MACHINE, text)
    is_moving = machine != setting["machine"]
    if not results:
        raise Refusal("\n".join([f"{folder} has no whole result of this code and machine", *lines]))
    if is_moving and left_out:
        problem = f"the page is for {machine}. Figures from {setting['machine']} must fill it all"
        raise Refusal("\n".join([problem, *lines]))
    for section, own in results.items():
        marked = rf"(?<=<!-- {section} -->\n)(\|.*\n)+"
        text, found = re.subn(marked, report.SECTIONS[section](own), text)
        if not found:
            raise Refusal(f"{page} has no table for {section}")
    page.write_text(re.sub(_MACHINE, setting["machine"], text))
    if left_out:
        lines.append("The page keeps its earlier tables for those.")
    if absent := [section for section in report.PLOTTED if section in left_out]:
        lines.append(f"The plot stays as it was, since it also shows: {' '.join(absent)}")
    else:
        report.plot(results, manual / "speed.svg")
    if is_moving:
        lines.append(f"The page is now for {setting['machine']}: say so in its text.")
    return [f"Written to {page}: {' '.join(results)}", *lines]
