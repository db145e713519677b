#!/usr/bin/env bash
# Builds a host: build.sh TORCH OUTPUT [host | shared_host].
# TORCH is libtorch's folder, or that of the torch package.
set -euo pipefail
torch="$1" output="$2" name="${3:-host}"
# libtorch.so brings in CUDA, if the build has it, although the program names none of its symbols.
"${CXX:-g++}" -std=c++20 "$(dirname "$0")/$name.cpp" -o "$output" \
    -isystem "$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" \
    -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10
