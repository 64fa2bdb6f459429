#!/usr/bin/env bash
# Test the CUDA back end on a GPU or, where there is none, on its emulation.
source "$(dirname "$0")/common.sh"

tree=$ROOT/build-cuda
export PULLBACK_TEST_DEVICE=cuda
unset PULLBACK_CUDA_BACKEND PULLBACK_CACHE_MB

status=0
run() {
  echo "-- ${*//$tree\//}"
  "$@" --gtest_brief=1 || status=1
}

build_tests() {
  need_apt libgtest-dev "${DEMO_PACKAGES[@]}"
  build "$tree" -DPULLBACK_TESTS=ON -DPULLBACK_EXAMPLES=ON -DPULLBACK_MPI=OFF \
    -DPULLBACK_PYTHON=$with_python -DPython_EXECUTABLE="$PYTHON" "$@"
  [[ -x $tree/examples/spatial_transformer ]] || left_out+=" The demo was not built."
}

on_gpu() {
  where="on $(nvidia-smi --query-gpu=name --format=csv,noheader | sed -n 1p)"
  echo "Testing $where."
  build_tests -DPULLBACK_CUDA=ON -DPULLBACK_EMULATE_CUDA=OFF
  run "$tree/tests/pullback_tests"
  run "$tree/tests/cuda/pullback_cuda_tests"

  if ! command -v compute-sanitizer >/dev/null; then
    left_out+=" compute-sanitizer is not on PATH, so it was not run."
    return
  fi
  # Without the cache, each buffer is fresh and ends where its array does.
  local sanitize=(env PULLBACK_CACHE_MB=0 compute-sanitizer --error-exitcode 1 --tool)
  run "${sanitize[@]}" memcheck "$tree/tests/pullback_tests" \
    --gtest_filter='Catalogue.*Values*:Catalogue.*Adjoint*:Required*:*Faults.*'
  for tool in memcheck initcheck racecheck synccheck; do
    run "${sanitize[@]}" $tool "$tree/tests/cuda/pullback_cuda_tests" --gtest_filter='Parity*:Scatter*'
  done
}

on_emulation() {
  where="on the emulation, not on a GPU"
  echo "There is no GPU. Testing $where."
  local nvcc=ON
  command -v "${CUDACXX:-nvcc}" >/dev/null ||
    { nvcc=OFF && left_out+=" There is no nvcc, so the real back end was not compiled."; }
  need_apt libboost-context-dev
  build_tests -DPULLBACK_CUDA=$nvcc -DPULLBACK_EMULATE_CUDA=ON

  export PULLBACK_CUDA_BACKEND=$tree/lib/libpullback_cuda_emulation.so
  run "$tree/tests/cuda/pullback_emulation_tests"
  # A small GPU fills up quickly, and makes convolutions work in pieces.
  export PULLBACK_EMULATED_MB=256
  run "$tree/tests/cuda/pullback_cuda_tests"
  # Without the cache, each buffer is poisoned and ends where its array does.
  export PULLBACK_CACHE_MB=0
  run "$tree/tests/cuda/pullback_cuda_tests" --gtest_filter='Parity*:Scatter*'
  unset PULLBACK_EMULATED_MB
  # An emulated GPU uses one core, so the long suite is shared among several.
  echo "-- tests/pullback_tests"
  in_shards "$tree/tests/pullback_tests" --gtest_filter='-Heavy.*:LargeSizes.*' || status=1
}

# The Python packages are not installed here, so that a machine with no network can run the rest.
with_python=ON left_out=
"$PYTHON" -c 'import pybind11, pytest' 2>/dev/null ||
  { with_python=OFF && left_out+=" The Python tests need the environment that ./dev test makes."; }

if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then on_gpu; else on_emulation; fi
if [[ $with_python == ON ]]; then
  PYTHONPATH=$tree/python "$PYTHON" -m pytest -q -m device || status=1
fi
echo "The CUDA tests $( ((status)) && echo FAILED || echo passed) $where.$left_out"
exit $status
