#!/usr/bin/env bash
# Gives a verdict and figures for this machine's GPU within ten minutes. The current environment
# needs `pip install ".[cuda,dev]"`, or any supported torch with CUDA and FBGEMM's CPU build.
# Usage: scripts/gpu.sh [arguments of benchmark.py]
# DEVICE=sim rehearses it on the simulated accelerator, where the figures mean nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
device="${DEVICE:-cuda}"
if [ "$device" = sim ]; then
    export TRITON_INTERPRET=1
    set -- --scale 0.02 "$@"
fi

failed=()
stage() { # name, seconds, command
    echo "== $1"
    timeout --signal INT --kill-after 10 "$2" "${@:3}" && echo "== $1 passed" || failed+=("$1")
}
workers="$(($(nproc) < 12 ? $(nproc) : 12))"
pytest=(python -m pytest --device "$device" --quiet -rfEs --tb short --disable-warnings
    --numprocesses "$workers" --maxschedchunk 1)
# The kernels come first, so that a timeout later cannot lose the verdict on them.
stage kernels 120 "${pytest[@]}" tests/{kernels,ops} tests/test_cuda.py
stage tests 240 "${pytest[@]}" tests/{delta,end_to_end,ir,model,publisher,replica,tracking} \
    tests/serve/test_{merging,model,ranking}.py tests/test_{budgets,simulated_device}.py
stage benchmark 210 python scripts/benchmark.py --device "$device" --repeats 3 --only \
    lookup_kernel delta_store record_and_read capture_kernels sparse_read dense_step apply_delta \
    publish_to_visible loaded_program sequence_lookup fused_lookup fused_step "$@"

if [ "${#failed[@]}" -gt 0 ]; then
    echo "FAILED on $device, or out of time: ${failed[*]}"
    exit 1
fi
echo "PASSED on $device in $SECONDS s"
