#!/usr/bin/env bash
# Build for one instruction set, and run the C++ tests whose names hold WORD: ./dev quick lrn
source "$(dirname "$0")/common.sh"

need_apt libgtest-dev nlohmann-json3-dev
set=$(instruction_set)
build build-quick -DPULLBACK_CUDA=OFF -DPULLBACK_EXAMPLES=OFF -DPULLBACK_MPI=OFF \
  -DPULLBACK_CPU_SETS="$set" -- "pullback_cpu_$set" pullback_tests

# The catalogue names a test after its op, as in flex_pooling, and other suites as in FlexPooling.
filter=
for word in "${@:-}"; do filter+="*$word*:*$(sed -E 's/(^|_)(.)/\U\2/g' <<<"$word")*:"; done
build-quick/tests/pullback_tests --gtest_filter="$filter" --gtest_list_tests |
  sed 's/ *#.*//' | grep '^  ' ||
  { echo "No test's name holds '$*'. Try an op's name, such as grid_sample." >&2 && exit 2; }
in_shards build-quick/tests/pullback_tests --gtest_filter="$filter"
