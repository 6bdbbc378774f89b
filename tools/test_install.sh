#!/usr/bin/env bash
# Installs the last commit as a stranger would, and runs the README's first example and the command line.
#
#     tools/test_install.sh PYTHON [EXTRA ...]
#
# Without extras, it tries a built wheel and a git URL. Each extra gets an empty environment of its own.
set -euo pipefail
python=$1
shift
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git clone --quiet "$root" source
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' source/README.md > example.py
cat >> example.py <<'PYTHON'
from importlib.resources import files

assert files("arrayops").joinpath("py.typed").is_file()
np.testing.assert_allclose(x @ q.mT, x @ np.asarray(q, np.float64).T, atol=1e-2)
np.testing.assert_allclose(y.sum(axis=1), 1, rtol=1e-5)
ao.save("dense.safetensors", {"weight": np.random.randn(64, 256).astype(np.float32)})
PYTHON

check() {
    echo "== $("$python" --version): $1"
    rm -rf env
    "$python" -m venv env
    env/bin/pip install --quiet --no-compile --disable-pip-version-check "$1"
    env/bin/python -W error example.py
    env/bin/arrayops info
    env/bin/arrayops quantize dense.safetensors small.safetensors --format q4_k
    env/bin/arrayops inspect small.safetensors | grep q4_k
    rm ./*.safetensors
}

"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir wheels ./source
wheel=$(echo wheels/*.whl)
if (($# == 0)); then
    check "$wheel"
    check "git+file://$work/source"
fi
for extra; do
    check "${wheel}[$extra]"
done
