// How many cores this process can keep busy.
#pragma once

#include <filesystem>
#include <optional>

namespace pullback {

/// The cores that the process may run on, or fewer if a container's CPU quota says so.
int usable_cores();

/// The tightest CPU quota of this process's control groups and their ancestors, in cores, rounded
/// up. `root` is the folder that holds `proc` and `sys`.
std::optional<int> cpu_quota(const std::filesystem::path& root);

}  // namespace pullback
