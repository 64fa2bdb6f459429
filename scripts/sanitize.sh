#!/usr/bin/env bash
# Run the C++ tests under AddressSanitizer and UBSan or, with `thread`, under ThreadSanitizer.
source "$(dirname "$0")/common.sh"

if [[ ${1:-} == thread ]]; then
  shift
  folder=build-thread sanitizers=thread
  filter='Concurrency.*:Catalogue.LargeSameBits*:Random.*' # the tests that run several threads
else
  folder=build-address sanitizers=address,undefined,float-cast-overflow
  filter='-Heavy.*'
fi

build_sanitized $folder $sanitizers pullback_tests pullback_system_tests
in_shards $folder/tests/pullback_tests --gtest_filter="$filter" "$@"
[[ $sanitizers == thread ]] || in_shards $folder/tests/pullback_system_tests "$@"
