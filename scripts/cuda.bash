# What `test cuda`, `bench cuda` and `kernels` share: one build, and stages that leave reports.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

TREE=$ROOT/build-cuda
REPORTS=$TREE/reports
OFFLINE=$ROOT/.offline # see gather.sh
unset PULLBACK_CUDA_BACKEND PULLBACK_CACHE_MB
export PYTHONPATH=$TREE/python${PYTHONPATH:+:$PYTHONPATH}

if [[ -d $OFFLINE && ! -x $PYTHON ]]; then
  PYTHON=$(command -v python3)
  version=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
  PYTHONPATH+=:$OFFLINE/python:$OFFLINE/python$version
  export CMAKE_PREFIX_PATH=$OFFLINE/usr${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  need_apt() { :; }
  need_pip() { :; }
fi

HAS_NVCC=$(command -v "${CUDACXX:-nvcc}" >/dev/null && echo ON || echo OFF)
if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
  HAS_GPU=true
  WHERE="on $(nvidia-smi --query-gpu=name --format=csv,noheader | sed -n 1p)"
  OPTIONS=(-DPULLBACK_CUDA=ON -DPULLBACK_EMULATE_CUDA=OFF -DCMAKE_CUDA_ARCHITECTURES=native)
  BACKEND=pullback_cuda
else
  HAS_GPU=false
  WHERE="on the emulation, not on a GPU"
  OPTIONS=(-DPULLBACK_CUDA="$HAS_NVCC" -DPULLBACK_EMULATE_CUDA=ON
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-90-real}")
  BACKEND=pullback_cuda_emulation
  export PULLBACK_CUDA_BACKEND=$TREE/lib/libpullback_cuda_emulation.so
fi

need_cuda_packages() {
  need_apt libgtest-dev "${DEMO_PACKAGES[@]}"
  $HAS_GPU || need_apt libboost-context-dev
  need_pip -r scripts/requirements.txt
}

# build_targets TARGET...
build_targets() {
  build "$TREE" "${OPTIONS[@]}" -DPULLBACK_TESTS=ON -DPULLBACK_EXAMPLES=ON -DPULLBACK_MPI=OFF \
    -DPULLBACK_PYTHON=ON -DPython_EXECUTABLE="$PYTHON" -DPULLBACK_CPU_SETS="$(instruction_set)" \
    -- "$@"
}

stage_build() { build_targets pullback_python "$BACKEND"; }

# run_stages KIND [STAGE...]: runs the function stage_STAGE for each, or for all of $STAGES, and
# keeps what it prints in a report. A stage fails if it skipped a test.
run_stages() {
  local kind=$1 stage failed=()
  shift
  (($#)) || set -- "${STAGES[@]}"
  for stage in "$@"; do
    [[ " ${STAGES[*]} " == *" $stage "* ]] && continue
    echo "There is no stage '$stage' $WHERE. The stages are: ${STAGES[*]}" >&2
    exit 2
  done

  need_cuda_packages
  mkdir -p "$REPORTS"
  for stage in "$@"; do
    local report=$REPORTS/$kind-$stage.txt start=$SECONDS verdict=passed
    echo "==== $kind cuda $stage, $WHERE" | tee "$report"
    # Within `if` or `||`, bash would let the stage go on after a command has failed.
    set +e
    (set -e && "stage_${stage//-/_}") 2>&1 | tee -a "$report"
    ((PIPESTATUS[0] == 0)) || verdict=FAILED
    set -e
    if grep -qE '\[  SKIPPED \]|[0-9]+ skipped' "$report"; then verdict="FAILED, as it skipped tests,"; fi
    echo "==== $stage $verdict in $((SECONDS - start)) s" | tee -a "$report"
    [[ $verdict == passed ]] || failed+=("$stage")
    [[ $verdict == passed || $stage != build* ]] || break
  done

  if ((${#failed[@]})); then
    echo "These stages FAILED $WHERE: ${failed[*]}. See $REPORTS."
    exit 1
  fi
  echo "These stages passed $WHERE: $*. See $REPORTS."
}

# in_time COMMAND...: on a GPU, fails a command that would take its stage past eight minutes, so
# that a hang does not use up the time on a borrowed machine.
in_time() {
  if $HAS_GPU; then timeout --verbose "${TIME_LIMIT:-450}" "$@"; else "$@"; fi
}
