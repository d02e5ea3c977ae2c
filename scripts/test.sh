#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
# With --oldest first, they run on the oldest Python that aenv supports.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh --tests
environment=.venv
if [[ ${1:-} == --oldest ]]; then
    environment=.venv/oldest
    shift
fi
exec "$environment/bin/python" -m pytest "$@"
