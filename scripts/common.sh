# What the other scripts share. Sourcing it moves to the repository's root.
set -euo pipefail

CALLER_DIR=$PWD
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$ROOT"

VENV=${PULLBACK_VENV:-$ROOT/.venv}
PYTHON=$VENV/bin/python
PYBIND11=$(grep -o '^pybind11[^ ]*' scripts/requirements.txt) # with its version bounds

# need_apt PACKAGE...: installs those that are missing. Where it cannot, it lists them and goes on,
# since the same software may have been installed another way.
need_apt() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  if command -v apt-get >/dev/null; then
    echo "Installing ${missing[*]}"
    "${apt[@]}" update >/dev/null || true # one unreachable source need not stop the others
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null && return 0
  fi
  echo "Cannot install here. If the next step fails, install these Debian packages or their" \
    "equivalents: ${missing[*]}" >&2
}

# need_pip REQUIREMENT...: installs into the virtual environment of $PYTHON, making it if need be.
need_pip() {
  if [[ ! -x $VENV/bin/pip ]]; then
    need_apt python3-venv python3-dev
    python3 -m venv "$VENV"
  fi
  "$PYTHON" -m pip install --quiet --disable-pip-version-check "$@" ||
    { echo "Cannot install these Python packages into $VENV: $*" >&2 && return 1; }
}

# configure DIR [CMAKE ARGS...]
configure() {
  need_apt g++ cmake ninja-build ccache libeigen3-dev
  # CMake reads both only for a new tree. With ccache, a second tree reuses the first one's objects.
  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
  cmake -S "$ROOT" -B "$1" --log-level=WARNING --no-warn-unused-cli "${@:2}" >/dev/null
}

# build DIR [CMAKE ARGS...] [-- TARGET...]
build() {
  local options=()
  while (($#)) && [[ $1 != -- ]]; do options+=("$1") && shift; done
  configure "${options[@]}"
  cmake --build "${options[0]}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    ${2:+--target "${@:2}"}
}

# What the C++ demo needs beyond the library.
DEMO_PACKAGES=(nlohmann-json3-dev libcli11-dev libstb-dev zlib1g-dev dataset-fashion-mnist)

# cuda_option ARGS...: the CMake option that builds CUDA only if a program's arguments ask for it.
cuda_option() {
  if [[ " $* " == *" --device"[\ =]cuda* ]]; then echo -DPULLBACK_CUDA=ON; else echo -DPULLBACK_CUDA=OFF; fi
}

# need_everything: installs what the library, the Python module, the demo and their tests need, and
# sets EVERYTHING to the CMake options that build them all without CUDA.
need_everything() {
  need_apt g++ cmake ninja-build ccache libeigen3-dev libgtest-dev python3-venv \
    python3-dev libopenmpi-dev openmpi-bin "${DEMO_PACKAGES[@]}"
  need_pip -r scripts/requirements.txt
  EVERYTHING=(-DPULLBACK_CUDA=OFF -DPULLBACK_TESTS=ON -DPULLBACK_EXAMPLES=ON -DPULLBACK_PYTHON=ON
    -DPython_EXECUTABLE="$PYTHON")
}

# instruction_set: prints that of PULLBACK_CPU, or else this processor's best.
instruction_set() {
  if [[ -n ${PULLBACK_CPU:-} ]]; then echo "$PULLBACK_CPU"
  elif grep -qsw avx512vl /proc/cpuinfo; then echo avx512
  elif grep -qsw avx2 /proc/cpuinfo; then echo avx2
  else echo baseline; fi
}

# in_shards PROGRAM ARGS...: runs a GoogleTest program with its tests shared among the cores.
in_shards() {
  seq 0 $(($(nproc) - 1)) |
    xargs -P 0 -I{} env GTEST_TOTAL_SHARDS="$(nproc)" GTEST_SHARD_INDEX={} "$@" --gtest_brief=1
}

# build_sanitized DIR SANITIZERS TARGET...: builds the C++ targets for one instruction set.
build_sanitized() {
  need_apt libgtest-dev nlohmann-json3-dev
  PULLBACK_CPU=$(instruction_set) && export PULLBACK_CPU
  build "$1" -DPULLBACK_SANITIZE="$2" -DPULLBACK_CPU_SETS="$PULLBACK_CPU" -DPULLBACK_CUDA=OFF \
    -DPULLBACK_MPI=OFF -DPULLBACK_EXAMPLES=OFF -DCMAKE_BUILD_TYPE=Debug \
    -DCMAKE_CXX_FLAGS_DEBUG="${OPTIMISE:--O1} -g1 -w" -- "pullback_cpu_$PULLBACK_CPU" "${@:3}"
  # Without the cache, each buffer has its own guarded allocation. One that is too large must fail
  # as it does outside a sanitizer.
  export PULLBACK_CACHE_MB=0 UBSAN_OPTIONS=print_stacktrace=1
  export ASAN_OPTIONS=allocator_may_return_null=1 TSAN_OPTIONS=allocator_may_return_null=1
}
