#!/usr/bin/env bash
# Sets up, then runs the example on an embedded stack. Arguments go to the example.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python examples/best_of_16.py "$@"
