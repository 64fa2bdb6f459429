#!/usr/bin/env bash
# Run the course's lessons, or those with the given numbers, and renew their outputs and pictures.
source "$(dirname "$0")/common.sh"

need_everything
need_apt chromium fonts-dejavu-core
build build "${EVERYTHING[@]}" -- pullback_python
PYTHONPATH=$ROOT/build/python:$ROOT/docs/course "$PYTHON" scripts/course_outputs.py "$@"
