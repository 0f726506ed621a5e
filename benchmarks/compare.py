"""Time the checkout's fastbuf against that of a commit, in turns: `python -m benchmarks.compare COMMIT`.

Equal processes differ by several percent, with where their memory happens to lie. So each side has several.
"""

import argparse
import io
import multiprocessing
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]


def unpacked(commit):
    """A folder with that commit's package. It is kept, and so are the kernels that are compiled there."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    if not (folder := ROOT / "build" / "compare" / name).exists():
        archive = subprocess.check_output(["git", "archive", name, "fastbuf"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def serve(folder, scale, pipe):
    """List the works. Then, for each name that comes, send the seconds of a call in a turn, or an error."""
    sys.path.insert(0, str(folder))
    from . import measure, timing
    from .works import SECTIONS

    works = {
        work.name: work for each in SECTIONS.values() for work in each if work.measure is measure.in_turns
    }
    pipe.send(list(works))
    current = turn = None
    while name := pipe.recv():
        try:
            if name != current:
                turn = None  # which frees the last work's buffer first
                turn = timing.turns_of(
                    measure.job_of(works[name], "fastbuf", works[name].setup.scaled(scale))
                )
                current = name
            pipe.send(turn())
        except Exception as error:  # as when a commit lacks an option
            pipe.send(repr(error))


def compared(name, pipes, rounds):
    seconds = [[] for _ in pipes]
    for _ in range(rounds):
        for number, pipe in enumerate(pipes):
            pipe.send(name)
            if isinstance(answer := pipe.recv(), str):
                return f"fails {('then', 'now')[number % 2]}: {answer}"
            seconds[number].append(answer)
    then, now = (median(map(median, seconds[side::2])) for side in range(2))
    return f"{then * 1e6:12.2f}{now * 1e6:12.2f}{now / then:12.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("works", nargs="*", help="parts of their names; by default all")
    parser.add_argument("--processes", type=int, default=3, help="for each side")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every capacity")
    options, context, pipes = parser.parse_intermixed_args(), multiprocessing.get_context("spawn"), []
    for folder in [unpacked(options.commit), ROOT] * options.processes:
        pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(folder, options.scale, theirs), daemon=True).start()
        theirs.close()
        pipes.append(pipe)
        names = pipe.recv()

    print(f"{'work':32}{'then, µs':>12}{'now, µs':>12}{'now / then':>12}")
    for name in names:
        if options.works and not any(part in name for part in options.works):
            continue
        print(f"{name:32}{compared(name, pipes, options.rounds)}", flush=True)
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
