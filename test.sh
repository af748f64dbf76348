#!/usr/bin/env bash
# Runs every test that this machine can. It needs Rust, Python 3.11 or later, and a C and C++ compiler.
# The peers that the tests compare with (PyTorch, Open MPI, MPICH) are installed from PyPI under target/.
set -euo pipefail
cd "$(dirname "$0")"

# shellcheck source=.ci/step
source .ci/step
# shellcheck source=.ci/venv
source .ci/venv
python3 -m bench install

step cargo test --workspace --locked
step gpu/check.sh --emulate

rm -rf target/wheels
step maturin build --locked --strip --out target/wheels
pip install --quiet --force-reinstall --no-deps target/wheels/*.whl
step pytest
