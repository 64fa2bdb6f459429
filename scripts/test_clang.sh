#!/usr/bin/env bash
# Build with clang, then run the C++ tests. Arguments go to CMake, as in -DEigen3_DIR=...
source "$(dirname "$0")/common.sh"

need_apt clang libgtest-dev nlohmann-json3-dev
build build-clang -DCMAKE_CXX_COMPILER=clang++ -DPULLBACK_CUDA=OFF -DPULLBACK_EXAMPLES=OFF "$@"
ctest --test-dir build-clang --parallel "$(nproc)" --output-on-failure --no-tests=error
