#!/bin/bash
# Runs the tests that need a GPU, several at a time. Ranks share a GPU where there are too few.
# It needs the installed wheel, torch, CuPy, pytest and pytest-xdist. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import cupy, torch; print(torch.__version__, torch.cuda.get_device_name())'
exec python -m pytest -n 6 -k "cuda or gpu" --ignore python/tests/manual "$@"
