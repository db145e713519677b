#!/usr/bin/env bash
# Sets up .venv if need be, and runs the demo. Arguments go to `rowdelta demo`.
set -euo pipefail
. "$(dirname "$0")/env.sh" cpu,serve
cd "$OLDPWD"
exec rowdelta demo "$@"
