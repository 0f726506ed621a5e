"""Write the GPU figures into docs/gpu.md: `python -m benchmarks.gpu_table build/gpu/benchmark.json`."""

import argparse
import json
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "gpu.md"
START, END = "<!-- gpu-benchmarks:start -->", "<!-- gpu-benchmarks:end -->"
PEERS = {"torch": "torch ring", "TorchRL": "TorchRL"}
TIMES = "\N{MULTIPLICATION SIGN}"


def table(run):
    """The table and its caption, from pytest-benchmark's JSON."""
    works = {}
    for result in run["benchmarks"]:
        if "real" in result["extra_info"]:
            _, seconds = works.setdefault(result["group"], (result["extra_info"], {}))
            seconds[result["params"]["contender"]] = result["stats"]["median"]
    if not works:
        raise ValueError("It has no results of benchmarks/test_gpu.py.")
    machine, (info, _) = run["machine_info"], next(iter(works.values()))
    if not info["real"]:
        raise ValueError("It was measured on the emulator or the CPU, not on a GPU.")
    if machine["scale"] != 1:
        raise ValueError(f"It was measured at {machine['scale']:g} times the stated sizes.")

    peers = [peer for peer in PEERS if any(peer in seconds for _, seconds in works.values())]
    head = ["call", "fastbuf", *(PEERS[peer] for peer in peers), "gain", "goal"]
    rows = [head, ["---"] * len(head), *(row(*work, peers) for work in works.values())]
    caption = (
        f"Median µs a call on one {info['device']}, with a driver for CUDA {info['driver'] // 1000}."
        f"{info['driver'] % 1000 // 10}, CuPy {info['cupy']} and torch {machine['packages']['torch']}.\n"
        "The gain is over the torch ring. Measure it with `.ci/gpu benchmark`."
    )
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in rows), "", caption])


def row(info, seconds, peers):
    gain, goals = seconds["torch"] / seconds["fastbuf"], []
    if info["goal"]:
        goals.append(f"{info['goal']:g}{TIMES}: {'met' if gain >= info['goal'] else '**missed**'}")
    if info["limit"] and "H100" in info["device"]:
        met = seconds["fastbuf"] < info["limit"]
        goals.append(f"under {info['limit'] * 1e6:g} µs: {'met' if met else '**missed**'}")
    times = [f"{seconds[name] * 1e6:,.1f}" if name in seconds else "" for name in ("fastbuf", *peers)]
    return [info["title"] + ", captured" * info["captured"], *times, f"{gain:.2f}{TIMES}", "; ".join(goals)]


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
