"""The chart: every contender's cost relative to fastbuf's, and cost against the size of the buffer."""

from matplotlib.figure import Figure

# Colours that stay apart for colour-blind readers, and a marker each.
STYLES = {
    "fastbuf": ("#000000", "o"),
    "SB3": ("#0072b2", "s"),
    "cpprb": ("#d55e00", "D"),
    "Tianshou": ("#009e73", "^"),
    "TorchRL": ("#cc79a7", "v"),
    "Flashbax": ("#e69f00", "P"),
    "NumPy": ("#56b4e9", "X"),
    "copy": ("#888888", "*"),
}


def draw(rows, path):
    headline = [row for row in rows if row.info["headline"] and "fastbuf" in row.costs]
    curves = list(dict.fromkeys(row.info["curve"] for row in rows if row.info["curve"]))
    figure = Figure(figsize=(10, 8.5 if curves else 5), layout="constrained")
    panels = figure.subfigures(2, height_ratios=(3, 2)) if curves else [figure]

    axes = panels[0].subplots()
    _relative_costs(axes, headline)
    panels[0].legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False)
    if curves:
        for axes, curve in zip(panels[1].subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
            _cost_by_size(axes, curve, [row for row in rows if row.info["curve"] == curve])

    for axes in figure.axes:
        axes.grid(color="#e6e6e6")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _relative_costs(axes, rows):
    axes.axvline(1, color="black", linewidth=1, zorder=1)
    for index, (name, (color, marker)) in enumerate(STYLES.items()):
        # A small shift for each contender keeps equal costs from hiding each other.
        shift = 0 if name == "fastbuf" else (index - len(STYLES) / 2) * 0.06
        points = [(row.gain(name), line + shift) for line, row in enumerate(rows) if name in row.costs]
        axes.plot([x for x, _ in points], [y for _, y in points], marker, color=color, label=name)
    axes.set_yticks(range(len(rows)), [row.info["title"] for row in rows])
    axes.set(xscale="log", xlabel="cost relative to fastbuf (left is better)")
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.invert_yaxis()


def _cost_by_size(axes, title, rows):
    for name, (color, marker) in STYLES.items():
        present = [row for row in rows if name in row.costs]
        microseconds = [row.costs[name] * 1e6 for row in present]
        axes.plot([row.info["capacity"] for row in present], microseconds, marker=marker, color=color)
    axes.set(xscale="log", ylim=(0, None), xlabel="rows held", ylabel="µs a call")
    axes.set_title(title, fontsize="medium")
