#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/env.sh" cpu,dev
exec pytest --quiet --numprocesses 2 --dist worksteal --disable-warnings "$@"
