#!/usr/bin/env bash
# Makes the environment in which the benchmark runs NVIDIA's Triton. PyTriton needs NumPy 1.
# Usage: scripts/install-triton.sh DIR, and then TRITON_ENV=DIR for scripts/benchmark.py.
set -euo pipefail
"${PYTHON:-python3}" -m venv "$1"
"$1/bin/pip" install --quiet "$(cd "$(dirname "$0")/.." && pwd)[cpu]" nvidia-pytriton==0.7.0 "numpy<2"
