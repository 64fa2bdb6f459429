#!/usr/bin/env bash
# Install the last commit outside the checkout and train with it: cmake, fetch, wheel, git, or all.
source "$(dirname "$0")/common.sh"

need_apt g++ git cmake ninja-build ccache libeigen3-dev python3-venv python3-dev
need_pip build

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$ROOT" "$work/source"
cp -r tests/install "$work/consumer"
cd "$work"

# Every build folder lies directly inside its sources, so ccache sees the same relative paths.
export TMPDIR=$work CCACHE_BASEDIR=$work CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_GENERATOR=Ninja
export CMAKE_BUILD_TYPE=Release CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CXX=${CXX:-c++} SKBUILD_BUILD_DIR=build PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

# quietly COMMAND...: shows the output only if it fails.
quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log" && return 1; }; }

# train_in_cpp DIR CMAKE ARGS...
train_in_cpp() {
  quietly cmake -S consumer -B "$@"
  quietly cmake --build "$1" --target train
  "$1/train"
}

# train_in_python REQUIREMENT
train_in_python() {
  "$PYTHON" -m venv --clear env
  CMAKE_ARGS=-DPULLBACK_CUDA=OFF quietly env/bin/pip install "$1"
  env/bin/python consumer/train.py
}

check_cmake() {
  quietly cmake -S source -B source/build -DPULLBACK_CUDA=OFF -DPULLBACK_TESTS=OFF -DPULLBACK_EXAMPLES=OFF
  quietly cmake --build source/build
  quietly cmake --install source/build --prefix "$work/installed"
  rm -rf source/build
  mv installed moved
  train_in_cpp found -DCMAKE_PREFIX_PATH="$work/moved"
}

check_fetch() {
  train_in_cpp source/build-fetch -DPULLBACK_SOURCE="$work/source" -DPULLBACK_CUDA=OFF
}

# The wheel is built from the sdist, with the system's Eigen and nlohmann-json out of sight.
check_wheel() {
  CMAKE_ARGS="-DPULLBACK_CUDA=OFF -DCMAKE_IGNORE_PATH='/usr/share/eigen3/cmake;/usr/include'" \
    SKBUILD_BUILD_VERBOSE=true quietly "$PYTHON" -m build source --outdir dist
  grep -q cmeel.prefix log || { echo "The wheel was not built with PyPI's Eigen." && return 1; }
  grep -q nlohmann_json/include log || { echo "The wheel was not built with PyPI's JSON." && return 1; }
  local bytes
  bytes=$(stat --format=%s dist/*.whl)
  echo "$(basename dist/*.whl) has $bytes bytes"
  ((bytes < 10000000)) || { echo "The limit is 10 MB." && return 1; }
  train_in_python dist/*.whl
}

check_git() { train_in_python "git+file://$work/source"; }

for way in ${*:-cmake fetch wheel git}; do
  [[ $(type -t "check_$way") == function ]] ||
    { echo "There is no install '$way'. Choose from cmake, fetch, wheel and git." >&2 && exit 2; }
  echo "== $way"
  "check_$way"
done
echo "Every install trained."
