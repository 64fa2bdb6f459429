// Reading a file, and replacing one safely. Failures are FileErrors.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace pullback {

/// An open file or folder.
class File {
 public:
  /// `flags` are those of open(2). Errors call the file `name`.
  File(const std::string& path, int flags, std::string name);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  std::int64_t size() const;
  /// Reads exactly the next `count` bytes.
  void read(void* data, std::int64_t count) const;
  void write(std::string_view bytes) const;
  /// Waits until all that was written is on disk.
  void sync() const;

 private:
  std::string name_;
  int descriptor_;
};

/// Replaces a file atomically: `write` fills a temporary file, which is then renamed to `path`.
/// A symbolic link is followed, and the permissions of the previous file are kept.
void replace_file(const std::string& path, const std::function<void(const File&)>& write);

}  // namespace pullback
