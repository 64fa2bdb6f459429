// Byte 0 picks an op, byte 1 its sample, and each further byte one way to corrupt the call.
#include <iostream>

#include "tests/catalogue/corrupt.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  using namespace pullback::test;
  if (size < 2) return 0;
  size_t next = 2;
  const auto choose = [&](int count) { return next < size ? data[next++] % count : 0; };
  const std::string fault =
      run_corrupted(catalogue()[data[0] % catalogue().size()], data[1], choose);
  if (fault.empty()) return 0;
  std::cerr << fault << '\n';
  std::abort();
}
