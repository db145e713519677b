# Sourced by the other scripts: creates or updates .venv, activates it, and enters the checkout.
# Usage: . scripts/env.sh EXTRAS
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python="${PYTHON:-python3}"
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "rowdelta needs Python 3.11 or newer; point PYTHON at one." >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
. .venv/bin/activate
stamp=".venv/installed-$1"
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing rowdelta[$1] into .venv ..." >&2
    pip install --quiet --editable ".[$1]"
    cp pyproject.toml "$stamp"
fi
