#!/usr/bin/env bash
# Test the CUDA back end on a GPU or, without one, on its emulation. Arguments name the stages.
source "$(dirname "$0")/cuda.bash"

export PULLBACK_TEST_DEVICE=cuda PYTHONUNBUFFERED=1
# A convolution works in pieces only once it fills its scratch, which a large GPU makes rare.
export PULLBACK_CONV_SCRATCH_MB=1
# This cache grows with each new shape, which the test of resident memory would take for a leak.
export CUBLASLT_HEURISTICS_CACHE_CAPACITY=0

SUITE=$TREE/tests/pullback_tests
KERNEL_TESTS=$TREE/tests/cuda/pullback_cuda_tests
# These test promises that only the CPU makes.
CPU_ONLY='MemoryCap.*:LongSums.MatrixProducts:Ulps.PowersThatFitAreExact:Pyramid.TwelveLookupsHoldAFewMaps'
LARGE='Heavy.*:LargeSizes.*'
DERIVATIVES='*ThirdOrder*'
# These two take longer on the emulation than all the other ops' together.
CORRELATION='*ThirdOrder/correlation_cost:*ThirdOrder/spatial_correlation_sample'
# A shard may get no test that uses the GPU.
SANITIZER=(compute-sanitizer --error-exitcode 1 --require-cuda-init no)
PARITY='Parity*:Scatter*'

if $HAS_GPU; then
  STAGES=(build build-tests kernels streams sanitize suite python derivatives correlation memcheck)
else
  STAGES=(build build-tests kernels streams sanitize suite python derivatives correlation nvcc)
fi

stage_build_tests() {
  # Naming the demo makes it an error that a library which it needs is missing.
  local targets=(pullback_tests pullback_cuda_tests spatial_transformer)
  $HAS_GPU || targets+=(pullback_emulation_tests)
  build_targets pullback_python "$BACKEND" "${targets[@]}"
}

# Each shard takes some of a GPU's memory, so there are at most 16. `nproc` obeys this variable.
sharded() { OMP_THREAD_LIMIT=16 in_time bash -c "$(declare -f in_shards); in_shards \"\$@\"" - "$@"; }

# The files whose tests take no device are left out, so that their imports need not be there.
device_tests() {
  local files
  mapfile -t files < <(grep -lE '[(, ](torch_)?device[,)]' tests/python/test_*.py)
  in_time "$PYTHON" -m pytest -q -rfEs -p no:cacheprovider -m "$1" "${files[@]}"
}

stage_kernels() {
  stage_build_tests
  # Some of these fill the memory, so they run one at a time, and the emulated GPU is a small one.
  PULLBACK_EMULATED_MB=256 in_time "$KERNEL_TESTS" --gtest_brief=1
}

stage_streams() {
  stage_build_tests
  if $HAS_GPU; then
    device_tests torch_device
  else
    "$TREE/tests/cuda/pullback_emulation_tests" --gtest_brief=1
    "$PYTHON" -m pytest -q -rfEs -p no:cacheprovider tests/python/test_cuda_emulated.py
  fi
}

# Without the cache, each buffer is fresh and ends where its array does.
stage_sanitize() {
  stage_build_tests
  export PULLBACK_CACHE_MB=0
  if ! $HAS_GPU; then
    sharded "$KERNEL_TESTS" --gtest_filter="$PARITY"
    return
  fi
  local tool status=0
  for tool in memcheck initcheck racecheck synccheck; do
    echo "-- $tool"
    TIME_LIMIT=110 sharded "${SANITIZER[@]}" --tool $tool "$KERNEL_TESTS" \
      --gtest_filter="$PARITY" || status=1
  done
  return $status
}

stage_suite() {
  stage_build_tests
  sharded "$SUITE" --gtest_filter="-$CPU_ONLY:$DERIVATIVES$($HAS_GPU || echo ":$LARGE")"
}

stage_python() {
  stage_build
  device_tests 'device and not torch_device'
}

stage_derivatives() {
  stage_build_tests
  sharded "$SUITE" --gtest_filter="$DERIVATIVES-$CORRELATION"
}

stage_correlation() {
  stage_build_tests
  sharded "$SUITE" --gtest_filter="$CORRELATION"
}

stage_memcheck() {
  stage_build_tests
  # The gradient checks would repeat the same small launches many thousand times under the sanitizer.
  # Tests that run out of memory on purpose make CUDA's calls fail, which is no fault.
  PULLBACK_CACHE_MB=0 sharded "${SANITIZER[@]}" --report-api-errors no \
    "$SUITE" --gtest_filter="-$CPU_ONLY:Heavy.*:$DERIVATIVES"
}

stage_nvcc() {
  [[ $HAS_NVCC == ON ]] || { echo "There is no nvcc to compile the real back end." && return 1; }
  build_targets pullback_cuda
}

run_stages test "$@"
