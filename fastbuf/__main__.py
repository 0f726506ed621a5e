"""The command line: `python -m fastbuf check` and `python -m fastbuf info`."""

import argparse
import sys
from collections.abc import Sequence

from fastbuf import selfcheck
from fastbuf._core import BACKENDS
from fastbuf._delivery.handoff import OUTPUTS
from fastbuf.checkpoint.info import describe
from fastbuf.errors import CheckpointError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastbuf")
    commands = parser.add_subparsers(required=True)
    check = commands.add_parser("check", help="compare a backend with the CPU, and print versions")
    check.add_argument("--backend", choices=BACKENDS, default="numba")
    check.add_argument("--output", choices=OUTPUTS, default="torch")
    check.add_argument("--device", help="such as cuda:1")
    check.set_defaults(run=_check)
    info = commands.add_parser("info", help="print a checkpoint's fields, sizes and episode statistics")
    info.add_argument("file")
    info.add_argument("--verify", action="store_true", help="also read every array and compare its checksum")
    info.set_defaults(run=_info)
    options = parser.parse_args(arguments)
    return int(options.run(options))


def _check(options: argparse.Namespace) -> int:
    print(*selfcheck.versions(options.backend), sep="\n", end="\n\n", flush=True)
    failed = False
    graphs = selfcheck.replays(options.backend, options.output, options.device)
    compared = "calls and graph replays" if graphs else "calls"
    for case in selfcheck.CASES:
        try:
            difference = next(
                selfcheck.differences(case, options.backend, options.output, options.device), None
            )
        except (ImportError, RuntimeError, MemoryError, ValueError) as error:
            print(f"FAILED  {case}: {type(error).__name__}: {error}")
            return 1
        print(f"FAILED  {case}: {difference}" if difference else f"ok      {case}: {compared}", flush=True)
        failed |= difference is not None
    return int(failed)


def _info(options: argparse.Namespace) -> int:
    try:
        print(describe(options.file, options.verify))
    except (CheckpointError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
