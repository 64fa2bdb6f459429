#!/usr/bin/env bash
# Build the Python package, and write docs/api.md from its docstrings.
source "$(dirname "$0")/common.sh"

need_everything
build build "${EVERYTHING[@]}"
PYTHONPATH=$ROOT/build/python "$PYTHON" scripts/write_reference.py
