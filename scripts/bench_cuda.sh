#!/usr/bin/env bash
# Time the workloads on a GPU or, without one, count their work. Arguments name the stages.
source "$(dirname "$0")/cuda.bash"

export PYTHONUNBUFFERED=1
STAGES=(build geometric lookups networks around inference)

measure() {
  stage_build
  if $HAS_GPU; then
    in_time "$PYTHON" benchmarks/compare.py --device cuda --peers torch "$@"
  else
    "$PYTHON" benchmarks/counts.py "$@"
  fi
}

stage_geometric() { measure --only geometric; }
stage_lookups() { measure --only lookups; }
stage_networks() { measure --only networks; }
stage_around() { measure --only around; }
stage_inference() { measure --only inference; }

# Options, such as --only WORD, go to the benchmark, and make one stage.
if [[ ${1:-} == -* ]]; then
  STAGES=(chosen) arguments=("$@")
  stage_chosen() { measure "${arguments[@]}"; }
  set --
fi
run_stages bench "$@"
