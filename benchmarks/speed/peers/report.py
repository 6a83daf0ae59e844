"""Ratios within each round, printed beside their targets."""

import json
import statistics

from benchmarks.common.throughput import spread
from benchmarks.speed.peers.rows import LABELS, OURS, ROWS, START_TARGETS, Target

UNITS = {"requests_per_s": "requests/s", "p50_ms": "ms", "start_s": "s", "resident_mb": "MB"}
DIGITS = {"requests_per_s": 0, "p50_ms": 3, "start_s": 2, "resident_mb": 1}


def figures(result, name, figure):
    return [run[figure] for run in result["runs"][name]]


def ratios(row, result):
    """By contender, how many times better trtserve was in each round."""
    ours, is_rate = figures(result, OURS, row.figure), row.figure == "requests_per_s"
    return {
        name: [
            mine / theirs if is_rate else theirs / mine
            for mine, theirs in zip(ours, figures(result, name, row.figure), strict=True)
        ]
        for name in result["runs"]
        if name != OURS
    }


def print_row(key, result):
    row = ROWS[key]
    shown, better = [*START_TARGETS] if key == "start" else [row.figure], ratios(row, result)
    lines = [[row.title, *(UNITS[each] for each in shown), "trtserve, times better"]]
    lines[0] += ["must", "aim", "settings"]
    for name in result["runs"]:
        target, settings = row.targets.get(name, Target()), result["settings"].get(name)
        line = [LABELS[name], *(spread(figures(result, name, x), DIGITS[x]) for x in shown)]
        line += [spread(better[name], 2) if name in better else ""]
        line += [f"{each:g}" if each else "" for each in (target.must, target.aim)]
        lines.append([*line, json.dumps(settings).replace('"', "")[1:-1] if settings else ""])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(flush=True)


def findings(key, result):
    """Yields the text of each must-reach target and each fault, and whether all is well."""
    row = ROWS[key]
    for name, values in ratios(row, result).items():
        if target := row.targets.get(name):
            text = f"{row.title}: {spread(values, 2)} times {LABELS[name]}"
            yield _judged(text, values, target, is_upper_limit=False)
    if key == "start":
        for name in (each for each in (OURS, "cold") if each in result["runs"]):
            for figure, target in START_TARGETS.items():
                values = figures(result, name, figure)
                text = f"{spread(values, DIGITS[figure])} {UNITS[figure]}"
                text = f"{row.title}: {text} for {LABELS[name]}"
                yield _judged(text, values, target, is_upper_limit=True)
    for fault in result.get("faults", ()):
        yield f"{row.title}: {fault}", False


def meets(values, bound, is_upper_limit=False):
    median = statistics.median(values)
    return median <= bound if is_upper_limit else median >= bound


def _judged(text, values, target, is_upper_limit):
    text += f"; must reach {target.must:g}"
    if target.aim:
        is_reached = meets(values, target.aim, is_upper_limit)
        text += f"; the aim of {target.aim:g} is {'reached' if is_reached else 'not reached'}"
    return text, meets(values, target.must, is_upper_limit)
