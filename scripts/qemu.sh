#!/usr/bin/env bash
# Run the C++ tests on emulated processors: Nehalem and Haswell or, with `aarch64`, a cross build.
source "$(dirname "$0")/common.sh"

need_apt qemu-user
# Emulated vector arithmetic is slow, so these are the suites that reach every kernel quickly. To
# run others, pass another --gtest_filter.
suites='Catalogue.Values/*:Catalogue.AdjointAndJvp/*:Catalogue.Halves*:Required*:*Faults.*'
tests=(tests/pullback_tests --gtest_filter="$suites")

if [[ ${1:-} == aarch64 ]]; then
  need_apt cmake make g++-aarch64-linux-gnu googletest nlohmann-json3-dev
  cross=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
  gtest=$ROOT/build-aarch64/googletest
  cmake -S /usr/src/googletest -B "$gtest/build" "${cross[@]}" -DBUILD_GMOCK=OFF \
    -DCMAKE_INSTALL_PREFIX="$gtest" >/dev/null
  cmake --build "$gtest/build" --target install >/dev/null
  build build-aarch64 "${cross[@]}" -DGTest_ROOT="$gtest" -DPULLBACK_CUDA=OFF \
    -DPULLBACK_EXAMPLES=OFF -DPULLBACK_MPI=OFF
  cd build-aarch64
  in_shards qemu-aarch64 -L /usr/aarch64-linux-gnu "${tests[@]}" "${@:2}"
else
  need_everything
  build build "${EVERYTHING[@]}"
  cd build
  for processor in Nehalem Haswell; do
    echo "On $processor:"
    in_shards qemu-x86_64 -cpu "$processor,check=off" "${tests[@]}" "$@"
  done
fi
