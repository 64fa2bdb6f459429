// Calls with wrong arguments, for the property tests and the fuzzer.
#pragma once

#include "tests/catalogue/catalogue.h"

namespace pullback::test {

/// Runs a small sample of `op`, forward and backward, with some options, shapes, dtypes and values
/// replaced. `choose(n)` makes each decision, from 0 to n - 1, where 0 leaves things as they are.
/// The op may give a result or refuse. The return value tells what else it did, or is empty.
/// With PULLBACK_TEST_TRACE set, the call is printed first, which tells what crashed or hung.
std::string run_corrupted(const Op& op, std::uint64_t variant,
                          const std::function<int(int)>& choose);

}  // namespace pullback::test
