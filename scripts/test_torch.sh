#!/usr/bin/env bash
# Test pullback.torch on another PyTorch, by default the oldest that has operators: test torch [2.5].
source "$(dirname "$0")/common.sh"

version=${1:-2.5}
need_everything
build build "${EVERYTHING[@]}"

# That PyTorch gets an environment of its own. The last transformers to accept 2.5 is a 4.
VENV=$ROOT/build-torch-$version
PYTHON=$VENV/bin/python
need_pip "torch==$version.*" torchvision "transformers<5" onnxruntime onnxscript pytest
PYTHONPATH=$ROOT/build/python "$PYTHON" -m pytest -q tests/python/test_torch_*.py "${@:2}"
