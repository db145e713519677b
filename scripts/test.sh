#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests: on the CPU, and on the simulated accelerator.
# With arguments, it runs pytest once, with those.
set -euo pipefail
. "$(dirname "$0")/env.sh" cpu,dev
pytest=(pytest --quiet --numprocesses 2 --dist worksteal --disable-warnings)
if [ "$#" -gt 0 ]; then
    exec "${pytest[@]}" "$@"
fi

# A run of its own, since registering a device changes torch for the whole process. It takes the
# time that the CPU's tests spend waiting.
report="$(mktemp)"
TRITON_INTERPRET=1 nice -n 10 "${pytest[@]}" --device sim > "$report" 2>&1 &
simulated=$!
trap 'kill "$simulated" 2> /dev/null || true; rm "$report"' EXIT
status=0
"${pytest[@]}" || status=$?
wait "$simulated" || status=$?
echo "On the simulated accelerator:"
cat "$report"
exit "$status"
