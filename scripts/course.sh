#!/usr/bin/env bash
# Open the course on backpropagation as notebooks. Arguments go to Jupyter.
source "$(dirname "$0")/common.sh"

need_apt nlohmann-json3-dev
need_pip numpy "$PYBIND11" matplotlib scikit-image jupytext notebook
build build-examples -DPULLBACK_CUDA=OFF -DPULLBACK_TESTS=OFF -DPULLBACK_EXAMPLES=OFF \
  -DPULLBACK_PYTHON=ON -DPython_EXECUTABLE="$PYTHON" -DPULLBACK_CPU_SETS="$(instruction_set)"

"$PYTHON" scripts/course_notebooks.py docs/notebooks
# The server's root is docs/, so that the lessons' links to the manual work.
PYTHONPATH=$ROOT/build-examples/python:$ROOT/docs/course PATH=$VENV/bin:$PATH \
  exec "$PYTHON" -m notebook --allow-root --ServerApp.root_dir="$ROOT/docs" \
  --JupyterNotebookApp.default_url=/notebooks/notebooks/README.ipynb "$@"
