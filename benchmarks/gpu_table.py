"""Write GPU figures into docs/performance.md: `python -m benchmarks.gpu_table build/gpu/benchmark.json`."""

import argparse
import json
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
START, END = "<!-- gpu-benchmarks:start -->", "<!-- gpu-benchmarks:end -->"
HEADS = {
    "fastbuf": "fastbuf",
    "torch": "ring",
    "TorchRL": "TorchRL",
    "fastbuf captured": "fastbuf, captured",
    "torch captured": "ring, captured",
    "torch compiled": "ring, compiled and captured",
    "copy": "copy, captured",
}
TIMES = "\N{MULTIPLICATION SIGN}"


def table(run):
    """The tables and their caption, from pytest-benchmark's JSON."""
    works = {}
    for result in run["benchmarks"]:
        if "real" in result["extra_info"]:
            _, seconds, sizes = works.setdefault(result["group"], (result["extra_info"], {}, {}))
            seconds[result["params"]["contender"]] = result["stats"]["median"]
            sizes[result["params"]["contender"]] = result["extra_info"]["nbytes"]
    if not works:
        raise ValueError("It has no results of benchmarks/test_gpu.py.")
    machine, (info, *_) = run["machine_info"], next(iter(works.values()))
    if not info["real"]:
        raise ValueError("It was measured on the emulator or the CPU, not on a GPU.")
    if machine["scale"] != 1:
        raise ValueError(f"It was measured at {machine['scale']:g} times the stated sizes.")

    names = [name for name in HEADS if any(name in seconds for _, seconds, _ in works.values())]
    times = [
        [info["title"], *(f"{seconds[name] * 1e6:,.1f}" if name in seconds else "" for name in names)]
        for info, seconds, _ in works.values()
    ]
    caption = (
        f"Median µs a call on one {info['device']}, with a driver for CUDA {info['driver'] // 1000}."
        f"{info['driver'] % 1000 // 10}, CuPy {info['cupy']} and torch {machine['packages']['torch']}:"
    )
    head = ["call", "gain, eager", "gain, captured", "time in copies", "MB held by fastbuf", "by the ring"]
    gains = markdown(head, [gains_of(*work) for work in works.values()])
    return "\n\n".join([caption, markdown(["call", *(HEADS[name] for name in names)], times), gains])


def markdown(head, rows):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    )


def gains_of(info, seconds, sizes):
    """Over the ring, and captured over the faster of its two captured forms."""
    eager, ours = seconds["torch"] / seconds["fastbuf"], seconds.get("fastbuf captured")
    cells = [info["title"], judged(f"{eager:.2f}{TIMES}", eager, least=info["goals"][0]), "", ""]
    if ours:
        gain = min(seconds["torch captured"], seconds["torch compiled"]) / ours
        cells[2] = judged(f"{gain:.2f}{TIMES}", gain, least=info["goals"][1])
        if info["limit"] and "H100" in info["device"]:
            cells[2] += ", " + judged(f"{ours * 1e6:.1f} µs", ours * 1e6, most=info["limit"] * 1e6)
        cells[3] = judged(f"{ours / seconds['copy']:.2f}", ours / seconds["copy"], most=info["copies"])
    held = sizes.get("fastbuf captured", sizes["fastbuf"]), sizes["torch"]
    return [*cells, *(f"{size / 1e6:,.0f}" for size in held)]


def judged(text, value, least=None, most=None):
    """With its goal, and in bold if it misses that."""
    if not (least or most):
        return text
    return f"{text if (value >= least if least else value <= most) else f'**{text}**'} ({least or most:g})"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark.json that .ci/gpu wrote")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args(arguments)
    try:
        text = table(json.loads(options.results.read_text("utf-8")))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot publish {options.results}. {error} Run .ci/gpu on a GPU.") from None
    before, _, rest = options.page.read_text("utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{options.page} needs the lines {START} and {END} where the table belongs.")
    options.page.write_text(f"{before}{START}\n{text}\n{END}{after}", "utf-8")
    print(text)


if __name__ == "__main__":
    main()
