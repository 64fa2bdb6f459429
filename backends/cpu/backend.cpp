// The CPU back end's memory, and the table through which the core calls it.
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
  // Huge pages spare page faults and TLB misses. From two on, aligning to one wastes little.
  constexpr int64_t huge_page = 2 << 20;
  const bool is_large = bytes >= 2 * huge_page;
  void* buffer = nullptr;
  if (posix_memalign(&buffer, is_large ? huge_page : cache_line_bytes, bytes) != 0) return nullptr;
#ifdef __linux__
  if (is_large) madvise(buffer, bytes, MADV_HUGEPAGE);
#endif
  return buffer;
}

void copy(int, void* to, const void* from, int64_t bytes) {
  constexpr double ns_per_byte = 0.1;
  parallel_for(bytes, ns_per_byte, [&](int64_t begin, int64_t end) {
    memcpy(as<char>(to) + begin, as<char>(from) + begin, end - begin);
  });
}

/// Room for the temporaries of a training step, and little of a machine that trains.
constexpr int64_t default_cache_bytes = int64_t{1} << 30;

#define PULLBACK_LIST_RUN(Kernel) .run_##Kernel = run,
const KernelTable kernels{PULLBACK_KERNELS(PULLBACK_LIST_RUN)};

const Backend table{.device_count = [] { return 1; },
                    .device_name = [](int) { return std::string(PULLBACK_CPU_SET); },
                    .activate = [](int) {},
                    .synchronize = [](int) {},
                    .allocate = allocate,
                    .release = [](int, void* buffer) noexcept { std::free(buffer); },
                    .cache_limit = [](int) { return default_cache_bytes; },
                    .upload = copy,
                    .download = copy,
                    .kernels = &kernels};

}  // namespace
}  // namespace pullback::cpu

const pullback::Backend* pullback_backend() { return &pullback::cpu::table; }
