#!/usr/bin/env bash
# Build for the CPU, then run the C++ and Python tests. Arguments go to pytest.
source "$(dirname "$0")/common.sh"

need_everything
need_apt chromium mpich
build build "${EVERYTHING[@]}"

status=0
ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error || status=1
PYTHONPATH=$ROOT/build/python "$PYTHON" -m pytest -q "$@" || status=1
exit $status
