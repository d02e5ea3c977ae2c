#!/usr/bin/env bash
# Sets up, then runs the tests.
#   scripts/test.sh                  what CI runs: the linters, then every test that is not long
#   scripts/test.sh --all            the same, then the long tests, a file at a time
#   scripts/test.sh [--all] ARGS...  only pytest, with those arguments
#   scripts/test.sh --oldest ARGS... the same, on the oldest Python and Celery that aenv supports
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -e .venv/made-with ]] || export PYTHON=${PYTHON:-newest}
scripts/setup.sh --tests
export PATH=$PWD/.venv/bin:$PATH # Redis and skopeo may be there

environment=.venv
chosen="not long"
while [[ ${1:-} == --all || ${1:-} == --oldest ]]; do
    if [[ $1 == --all ]]; then chosen=""; else environment=.venv/oldest; fi
    shift
done
if (($#)) || [[ $environment != .venv ]]; then
    exec "$environment/bin/python" -m pytest -m "$chosen" "$@"
fi

lint() {
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    .venv/bin/mypy
    .venv/oldest/bin/mypy # which knows what the standard library did not yet have
    .venv/bin/lint-imports
    "${CC:-cc}" -static -O2 -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror \
        -o /dev/null workers/envd/*.c
    "${CC:-cc}" -shared -fPIC -O2 -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror \
        -o /dev/null workers/native/*.c
}

# Each of these two keeps only one CPU busy.
lint &
linting=$!
.venv/bin/python -c 'from tests.rigs.targets import prepare_cache; prepare_cache()'
wait "$linting"

# Each run of pytest below would otherwise boot `base` for itself.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HEAD_START_FOLDER=$scratch/head-start

options=(-m "not long" --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations=10)
.venv/oldest/bin/python -m pytest "${options[@]}" -k "not firecracker" \
    tests/e2e/stack/test_pythons.py tests/e2e/fleet/test_exec.py \
    tests/client/rollouts/test_rollout_command.py tests/client/runner/test_signatures.py
.venv/bin/python -m pytest "${options[@]}"
[[ -z $chosen ]] || exit 0

# Each file has the host to itself, and gives back all that it held before the next begins.
failed=()
files=$(.venv/bin/python -m pytest -m long --collect-only -qq | grep -o '^tests/.*\.py')
for file in $files; do
    .venv/bin/python -m pytest -m long "$file" || failed+=("$file")
done
((${#failed[@]} == 0)) || { echo "Long tests failed in: ${failed[*]}" >&2 && exit 1; }
