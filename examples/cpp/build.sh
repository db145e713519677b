#!/usr/bin/env bash
# Builds host.cpp: build.sh TORCH OUTPUT. TORCH is libtorch's folder, or that of the torch package.
set -euo pipefail
torch="$1" output="$2"
# libtorch.so brings in CUDA, if the build has it, although the program names none of its symbols.
"${CXX:-g++}" -std=c++20 "$(dirname "$0")/host.cpp" -o "$output" \
    -isystem "$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" \
    -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10
