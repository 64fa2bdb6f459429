#!/usr/bin/env bash
# Check all code, or the given files, with clang-format, clang-tidy and ruff; the package with mypy.
source "$(dirname "$0")/common.sh"

need_everything
need_apt git clang-format clang-tidy libboost-context-dev
need_pip ruff mypy
build build "${EVERYTHING[@]}" -- pullback_python # mypy reads the stubs that this writes

# clang-tidy reads the CUDA kernels as the emulation compiles them. A file that is compiled once per
# instruction set is checked once, and one that is not in this build borrows a neighbour's flags.
configure build-lint "${EVERYTHING[@]}" -DPULLBACK_EMULATE_CUDA=ON -DPULLBACK_CPU_SETS=baseline \
  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON

chosen=("$@")
# on_files EXTENSIONS COMMAND...
on_files() {
  git ls-files --cached --others --exclude-standard "${chosen[@]}" | { grep -E "\.($1)$" || true; } |
    xargs --delimiter='\n' --no-run-if-empty "${@:2}"
}

status=0
on_files 'h|cpp|cu|cuh|js' clang-format --dry-run --Werror || status=1
on_files py "$PYTHON" -m ruff format --check || status=1
on_files py "$PYTHON" -m ruff check || status=1
"$PYTHON" -m mypy || status=1
on_files 'cpp|cu' -n 1 -P "$(nproc)" clang-tidy -p build-lint --quiet \
  --extra-arg=-Wno-unknown-warning-option --extra-arg=-Wno-ignored-optimization-argument 2>&1 |
  sed -E '/^[0-9]+ warnings? generated/d' || status=1

((status)) || echo "Lint passed."
exit $status
