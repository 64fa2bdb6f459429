// The CPU back end's memory and its table.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "backends/cpu/common/support.h"
#include "core/kernels.h"

namespace pullback::cpu {

PULLBACK_KERNELS(PULLBACK_DECLARE_RUN)

namespace {

void* allocate(int, int64_t bytes) {
  // The system would promise more than it has, and kill the process when that is touched.
  static const int64_t installed = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  if (bytes > installed) return nullptr;
  constexpr int64_t huge_page = 2 << 20;
  const bool large = bytes >= 2 * huge_page;
  void* buffer = nullptr;
  if (posix_memalign(&buffer, large ? huge_page : 64, bytes) != 0) return nullptr;
  if (large) madvise(buffer, bytes, MADV_HUGEPAGE);
  return buffer;
}

void copy(int, void* to, const void* from, int64_t bytes) {
  parallel_for(bytes, 0.1, [&](int64_t begin, int64_t end) {
    memcpy(as<char>(to) + begin, as<char>(from) + begin, end - begin);
  });
}

#define PULLBACK_LIST_RUN(Kernel) .run_##Kernel = run,
const KernelTable kernels{PULLBACK_KERNELS(PULLBACK_LIST_RUN)};

const Backend table{.device_count = [] { return 1; },
                    .device_name = [](int) { return std::string(PULLBACK_CPU_SET); },
                    .activate = [](int) {},
                    .synchronize = [](int) {},
                    .allocate = allocate,
                    .release = [](int, void* buffer) noexcept { std::free(buffer); },
                    .cache_limit = [](int) { return int64_t{1} << 30; },
                    .upload = copy,
                    .download = copy,
                    .hand_over = [](int, std::intptr_t) {},
                    .kernels = &kernels};

}  // namespace
}  // namespace pullback::cpu

const pullback::Backend* pullback_backend() { return &pullback::cpu::table; }
