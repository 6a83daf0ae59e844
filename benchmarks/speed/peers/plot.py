"""One picture of the results: medians and ranges, against the targets."""

import statistics

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.speed.peers.report import DIGITS, UNITS, figures, meets, ratios
from benchmarks.speed.peers.rows import LABELS, OURS, ROWS, START_TARGETS, Target

MET, MISSED, NO_TARGET = "#2f6fb7", "#c8402f", "#8793a1"
MUST = {"marker": "|", "markersize": 13, "markeredgewidth": 2, "color": "black", "linestyle": ""}
AIM = {"marker": "D", "markersize": 6, "fillstyle": "none", "color": "black", "linestyle": ""}
LINE_INCHES = 0.23
LEAST_RATIO = 0.2  # any less is drawn here, since the axis is logarithmic


def draw(results, path):
    """A line of a panel is (label, values, target), and a heading has no values."""
    compared = []
    for key, result in results.items():
        row = ROWS[key]
        if key != "start" and (better := ratios(row, result)):
            compared.append((row.title, None, None))
            compared += [(LABELS[x], better[x], row.targets.get(x, Target())) for x in better]
    start = results.get("start")
    heights = [len(lines) + 4 for lines in (compared, start and start["runs"]) if lines]
    figure = Figure(figsize=(9, LINE_INCHES * sum(heights) + 0.6), layout="constrained")
    if heights:
        panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        if compared:
            _draw_ratios(panels[0].subplots(), compared)
        if start:
            _draw_start(panels[-1].subplots(1, len(START_TARGETS), sharey=True), start)
    colors = {"met": MET, "missed": MISSED, "no target": NO_TARGET}
    keys = [Line2D([], [], marker="o", color=color, label=x) for x, color in colors.items()]
    keys += [Line2D([], [], label="must reach", **MUST), Line2D([], [], label="aim", **AIM)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)


def _draw_ratios(axes, lines):
    axes.set_xscale("log")
    axes.axvline(1, color="#c3cad2", zorder=0)
    _draw_lines(axes, lines, digits=2, is_upper_limit=False, floor=LEAST_RATIO)
    low, high = axes.get_xlim()
    ticks = [
        each for each in (0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20) if low < each < high
    ]
    axes.set_xticks(ticks, [f"{each:g}x" for each in ticks])
    axes.minorticks_off()
    axes.set_title("How many times better trtserve is, on the CPU: median and range", size=11)


def _draw_start(panels, result):
    titles = {"start_s": "Start to first answer", "resident_mb": "Resident after it"}
    for axes, (figure, target) in zip(panels, START_TARGETS.items(), strict=True):
        lines = [
            (LABELS[x], figures(result, x, figure), target if x in (OURS, "cold") else Target())
            for x in result["runs"]
        ]
        _draw_lines(axes, lines, DIGITS[figure], is_upper_limit=True)
        axes.set_xlim(0, 1.04 * axes.get_xlim()[1])
        axes.set_title(f"{titles[figure]}, {UNITS[figure]}", size=11)


def _draw_lines(axes, lines, digits, is_upper_limit, floor=0):
    for place, (_, values, target) in enumerate(lines):
        if not values:
            continue
        color, median = NO_TARGET, statistics.median(values)
        if target.must:
            color = MET if meets(values, target.must, is_upper_limit) else MISSED
        ends = [max(each, floor) for each in (min(values), max(values))]
        axes.plot(ends, [place, place], color=color, linewidth=2)
        axes.plot(max(median, floor), place, "o" if median >= floor else "<", color=color)
        for bound, style in ((target.must, MUST), (target.aim, AIM)):
            if bound:
                axes.plot(bound, place, zorder=1.5, **style)
        text, margin = f"{median:.{digits}f}", axes.get_yaxis_transform()
        axes.text(1.01, place, text, transform=margin, va="center", color=color)
        axes.axhline(place, color="#eef1f4", linewidth=0.8, zorder=-1)
    axes.set_yticks(range(len(lines)), [label for label, *_ in lines])
    for label, (_, values, _) in zip(axes.get_yticklabels(), lines, strict=False):
        label.set_fontweight("normal" if values else "bold")
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
