#include "core/cores.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <thread>

namespace pullback {
namespace {

namespace fs = std::filesystem;

/// One cgroup's CPU quota in cores, rounded up. A group without a quota says "max" or -1.
std::optional<int> quota_of(const fs::path& group) {
  int64_t quota = 0, period = 0;
  if (std::ifstream version_2(group / "cpu.max"); version_2) {
    version_2 >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return std::min<int64_t>((quota - 1) / period + 1, INT_MAX);
}

int visible_cores() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    return CPU_COUNT(&allowed);
  }
#endif
  return std::max<int>(std::thread::hardware_concurrency(), 1);
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path". cgroup v2 has a single line, with no controllers.
  std::string number, controllers, path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool has_cpu = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !has_cpu) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (has_cpu ? "cpu" : "");
    // Every ancestor is tried, because a container often sees its own group mounted as the root.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<int> quota = quota_of(mount / group);
      if (quota && (!tightest || quota < tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

int usable_cores() { return std::min(visible_cores(), cpu_quota("/").value_or(INT_MAX)); }

}  // namespace pullback
