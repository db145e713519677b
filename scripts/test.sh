#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests: on the CPU, and then on the simulated accelerator.
# With arguments, it runs pytest once, with those.
set -euo pipefail
. "$(dirname "$0")/env.sh" cpu,dev
pytest=(pytest --quiet --numprocesses 2 --dist worksteal --disable-warnings)
if [ "$#" -gt 0 ]; then
    exec "${pytest[@]}" "$@"
fi
"${pytest[@]}"
# A run of its own, since registering a device changes torch for the whole process.
TRITON_INTERPRET=1 "${pytest[@]}" --device sim
