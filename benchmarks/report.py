"""Write the figures of a benchmark run into docs/performance.md and README.md.

    python -m benchmarks.report results.json [more.json ...]

Only the text between each file's markers changes. If the files lack some works, as after a run with `-k`,
the tables are printed and no file changes.
"""

import argparse
from itertools import groupby
from pathlib import Path

from . import chart, results

START, END = "<!-- benchmarks:start -->", "<!-- benchmarks:end -->"
CHART = "performance.png"
TIMES = "\N{MULTIPLICATION SIGN}"
LABELS = {
    "cold-copy": "cold copy",
    "ideal": "ideal C",
    "called": "ideal C + call",
    "bare-env": "bare env",
    "at-1M": "fastbuf at 1M rows",
    "plain": "the plain way",
    "joined": "two fastbuf batches, joined",
}
VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("json", nargs="+", type=Path, help="files written by --benchmark-json")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the folder to change")
    parser.add_argument(
        "--print", action="store_true", help="print the tables with their targets, and change no file"
    )
    arguments = parser.parse_args()

    rows, machine = results.read(arguments.json)
    if not rows:
        raise SystemExit("these files hold no work of benchmarks/test_works.py")
    total = max(row.info["works_in_suite"] for row in rows)
    if arguments.print or len(rows) < total:
        print(sections(rows, judged=True))
        if not arguments.print:
            print(f"\nNo file was changed, because the results hold only {len(rows)} of the {total} works.")
        return
    docs = arguments.root / "docs"
    figure = f"![Each buffer's cost relative to fastbuf's, and cost by the number of rows held]({CHART})"
    page = [f"Measured on {hardware(machine)}, with {versions(machine)}.", figure, sections(rows)]
    blocks = {
        docs / "performance.md": "\n\n".join(page),
        arguments.root / "README.md": headline(rows, machine),
    }
    # Nothing is written until both files are known to have their markers.
    texts = {path: between_markers(path, block) for path, block in blocks.items()}
    chart.draw(rows, docs / CHART)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


def between_markers(path, block):
    before, _, rest = path.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{path} needs the line {START} and, after it, the line {END}")
    return f"{before}{START}\n{block}\n{END}{after}"


def headline(rows, machine):
    def against(row, role):
        name = row.best(role)
        return f"{ratio(row.gain(name))}{f' ({name})' if role == 'library' else ''}" if name else ""

    header = ["work", "fastbuf", "against a hand-written buffer", "against the best library"]
    lines = [
        [row.info["title"], cost(row, "fastbuf"), against(row, "by hand"), against(row, "library")]
        for row in rows
        if row.info["headline"] and row.gain()
    ]
    return (
        f"{table(header, lines)}\n\n"
        "Above 1\N{MULTIPLICATION SIGN}, fastbuf is ahead, and it is behind where the ratio is bold. The "
        f"libraries are SB3, cpprb, Tianshou, TorchRL and Flashbax, measured in the same run on "
        f"{hardware(machine)}. [docs/performance.md](docs/performance.md) has the method and every figure."
    )


def sections(rows, judged=False):
    return "\n\n".join(
        f"### {title}\n\n{section(list(group), judged)}"
        for title, group in groupby(rows, lambda row: row.info["section"])
    )


def section(rows, judged):
    names = list(dict.fromkeys(name for row in rows for name in row.costs))
    columns = {"work": [row.info["title"] for row in rows]}
    columns |= {LABELS.get(name, name): [cell(row, name) for row in rows] for name in names}
    own = [next((name for name in ("plain", "at-1M") if name in row.costs), None) for row in rows]
    columns["ratio"] = [ratio(row.gain(name), bold=not name) for row, name in zip(rows, own, strict=True)]
    columns["target"] = [targets(row) if judged else "" for row in rows]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    text = table(list(columns), zip(*columns.values(), strict=True))

    absent = dict.fromkeys(item for row in rows for item in row.info["absent"].items())
    notes = " ".join(f"{name} is left out where {reason}." for name, reason in absent)
    return f"{text}\n\n{notes}" if notes else text


def table(header, lines):
    rule = ["---" if name in ("work", "target") else "--:" for name in header]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])


def cell(row, name):
    if name not in row.costs:
        return ""
    text = f"*{cost(row, name)}*" if name == row.best_peer else cost(row, name)
    if "bare-env" in row.costs and name != "bare-env":
        text += f" ({(row.costs[name] - row.costs['bare-env']) * 1e6:+.1f})"
    return text


def targets(row):
    texts = []
    for kind, value, against in row.info["targets"]:
        label, gain = LABELS.get(against, against), row.gain(against)
        if kind == "limit":
            text = f"at most {amount(row, value)}"
        elif kind == "within":
            text = f"within {value:g}{TIMES} of {label}" + (f" ({1 / gain:.2f}{TIMES})" if gain else "")
        elif against:
            text = f"{value:g}{TIMES} {label}" + (f" ({gain:.2f}{TIMES})" if gain else "")
        else:
            text = f"{value:g}{TIMES}"
        texts.append(f"{text}: {VERDICTS[row.meets(kind, value, against)]}")
    return "; ".join(texts)


def ratio(gain, bold=True):
    """A loss is in bold."""
    text = f"{gain:.{2 if gain < 3 else 1}f}{TIMES}" if gain else ""
    return f"**{text}**" if bold and gain and round(gain, 2) < 1 else text


def cost(row, name):
    return amount(row, row.costs[name])


def amount(row, value):
    if row.in_bytes:
        return f"{value:,.0f}\N{NO-BREAK SPACE}B"
    value = float(f"{value:.3g}")  # before choosing the unit, or 999.7 µs would print as 1e+03
    unit, size = ("s", 1) if value >= 1 else ("ms", 1e-3) if value >= 1e-3 else ("µs", 1e-6)
    return f"{value / size:.3g}\N{NO-BREAK SPACE}{unit}"


def hardware(machine):
    text = "{cpu} ({cores} cores, {gibibytes} GiB, {system})".format(**machine)
    return text if machine["scale"] == 1 else f"{text} **at {machine['scale']:g} times the stated sizes**"


def versions(machine):
    return ", ".join(f"{name} {version}" for name, version in machine["versions"].items())


if __name__ == "__main__":
    main()
