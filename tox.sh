#!/bin/sh
# Run tox with the given arguments, installing it first in a private environment.
set -eu
cd "$(dirname "$0")"
if ! .tox/.runner/bin/python -c "import tox" 2>/dev/null; then
    python3 -m venv --clear .tox/.runner
    .tox/.runner/bin/python -m pip install --quiet --no-compile "tox>=4.22"
fi
exec .tox/.runner/bin/python -m tox "$@"
