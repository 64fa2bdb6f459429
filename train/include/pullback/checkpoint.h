// Checkpoints, as safetensors files.
#pragma once

#include <system_error>

#include "pullback/nn.h"

namespace pullback {

/// The longest list of names, dtypes and shapes that a file may start with, in bytes.
inline constexpr int64_t max_header_bytes = 16 << 20;

/// The system refused to open, read or write a file.
struct FileError : RuntimeError {
  FileError(std::string_view action, const std::string& path, std::error_code code)
      : RuntimeError("cannot ", action, " '", path, "': ", code.message(), "."), code(code) {}
  std::error_code code;
};

/// Replaces the file in one step, once all of it is on disk: a save that is killed or fails leaves
/// the previous file whole. Saving and loading need at most one tensor's worth of extra memory.
void save(const StateDict& tensors, const std::string& path);

/// `save`, for tensors that are not all in memory at once. `tensor_named` is called twice for each
/// name, first for the header and then for the data, and must give the same shape and dtype.
void save_each(const std::vector<std::string>& names,
               const std::function<Tensor(const std::string&)>& tensor_named,
               const std::string& path);

/// Narrow and unsigned integers widen. A damaged file is a ValueError, raised before any tensor is
/// allocated.
StateDict load(const std::string& path, Device device = {});

/// Several states as one, in which "weight" of the part "model" is "model.weight".
StateDict join_states(const std::map<std::string, StateDict>& parts);
/// The inverse of `join_states`: the tensors of one part, without its prefix.
StateDict state_part(const StateDict& joined, const std::string& part);

}  // namespace pullback
