#!/bin/sh
# Run tox with the given arguments, installing it first in a private environment.
set -eu
cd "$(dirname "$0")"
if ! .tox/.runner/bin/python -c "import tox" 2>/dev/null; then
    # Environments that name no Python get this one, so it must be supported.
    for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
        [ -n "$python" ] || { echo "fastbuf needs Python 3.11 or later on the PATH." >&2; exit 1; }
        "$python" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null && break
    done
    "$python" -m venv --clear .tox/.runner
    .tox/.runner/bin/python -m pip install --quiet --no-compile "tox>=4.26"
fi
exec .tox/.runner/bin/python -m tox "$@"
