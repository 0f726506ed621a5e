#!/bin/sh
# Run tox with the given arguments, installing it first in a private environment.
# Without any, run the quick tests beside ruff and mypy.
set -eu
cd "$(dirname "$0")"
if ! .tox/.runner/bin/python -c "import tox" 2>/dev/null; then
    # Environments that name no Python get this one, so it must be supported.
    for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10 ""; do
        [ -n "$python" ] || { echo "fastbuf needs Python 3.10 or later on the PATH." >&2; exit 1; }
        "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" 2>/dev/null && break
    done
    "$python" -m venv --clear .tox/.runner
    .tox/.runner/bin/python -m pip install --quiet --no-compile "tox>=4.26"
fi
[ $# -gt 0 ] || set -- run-parallel --parallel 2 --parallel-live
exec .tox/.runner/bin/python -m tox "$@"
