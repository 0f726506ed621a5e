"""Run a program on the stand-ins: `python -m emulator (script.py | -m module) [arguments]`."""

import runpy
import sys
from pathlib import Path

import emulator


def main():
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            with emulator.installed():
                runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            sys.argv = sys.argv[1:]
            sys.path.insert(0, str(Path(script).resolve().parent))
            with emulator.installed():
                runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
