#!/usr/bin/env bash
# Check the geometric ops' gradients, then train a spatial transformer on Fashion-MNIST. Try --help.
source "$(dirname "$0")/common.sh"

need_apt g++ cmake ninja-build ccache libeigen3-dev "${DEMO_PACKAGES[@]}"
build build-examples "$(cuda_option "$@")" -DPULLBACK_TESTS=OFF -DPULLBACK_PYTHON=OFF \
  -DPULLBACK_EXAMPLES=ON -DPULLBACK_CPU_SETS="$(instruction_set)"

cd "$CALLER_DIR"
exec "$ROOT/build-examples/examples/spatial_transformer" "$@"
