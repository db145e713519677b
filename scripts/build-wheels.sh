#!/usr/bin/env bash
# Builds wheels that install without the checkout:
#   pip install --find-links dist "dist/rowdelta-0.1.0-py3-none-any.whl[cpu]"
# A wheel built any other way names the FBGEMM placeholder by its path in the checkout.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
copy="$(mktemp -d)"
trap 'rm -rf "$copy"' EXIT
cp -R "$root/src" "$root/README.md" "$root/.gitignore" "$copy"
sed 's|"fbgemm-gpu @ .*"|"fbgemm-gpu==0+cpu"|' "$root/pyproject.toml" > "$copy/pyproject.toml"
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir "${1:-$root/dist}" \
    "$copy" "$root/scripts/fbgemm-gpu-placeholder"
