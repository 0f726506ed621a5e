"""The command line: `python -m fastbuf check`."""

import argparse
import sys
from collections.abc import Sequence

from fastbuf import selfcheck
from fastbuf.backends import BACKENDS
from fastbuf.backends.handoff import OUTPUTS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastbuf")
    commands = parser.add_subparsers(required=True)
    check = commands.add_parser("check", help="compare a backend with the CPU, and print versions")
    check.add_argument("--backend", choices=BACKENDS, default="numba")
    check.add_argument("--output", choices=OUTPUTS, default="torch")
    check.add_argument("--device", help="such as cuda:1")
    check.set_defaults(run=_check)
    options = parser.parse_args(arguments)
    return int(options.run(options))


def _check(options: argparse.Namespace) -> int:
    print(*selfcheck.versions(options.backend), sep="\n", end="\n\n", flush=True)
    failed = False
    for case in selfcheck.CASES:
        try:
            difference = next(
                selfcheck.differences(case, options.backend, options.output, options.device), None
            )
        except (ImportError, RuntimeError, MemoryError, ValueError) as error:
            print(f"FAILED  {case}: {type(error).__name__}: {error}")
            return 1
        print(f"FAILED  {case}: {difference}" if difference else f"ok      {case}", flush=True)
        failed |= difference is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
