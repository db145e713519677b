#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark in the current Python environment, which needs
# `pip install ".[cuda,dev]"`. What needs FBGEMM's CUDA build is skipped by name where it is absent.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")'
status=0
timeout 200 python -m pytest --verbose -rs tests/test_cuda.py || status=$?
timeout 380 python scripts/benchmark.py --device cuda --repeats 2 "$@" || status=$?
exit "$status"
