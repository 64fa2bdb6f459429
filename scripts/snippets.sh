#!/usr/bin/env bash
# Run every Python and C++ block of README.md and docs/, and the course. Arguments go to pytest.
source "$(dirname "$0")/common.sh"

need_everything
need_apt chromium
build build "${EVERYTHING[@]}"
PYTHONPATH=$ROOT/build/python "$PYTHON" -m pytest -q tests/docs "$@"
