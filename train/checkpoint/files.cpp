#include "train/checkpoint/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>

#include "pullback/checkpoint.h"

namespace pullback {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void throw_file_error(const char* action, const std::string& name,
                                   const std::error_code& code = {errno, std::generic_category()}) {
  throw FileError(action, name, code);
}

/// The system would stop reading the path at a null character, and so open another file.
const std::string& checked_path(const std::string& path) {
  if (path.find('\0') == std::string::npos) return path;
  throw ValueError("the path has a null character after '", path.c_str(), "'. Remove it.");
}

/// The path at the end of any chain of symbolic links, even if no file is there yet.
fs::path resolve_links(const fs::path& path) {
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path));
  return fs::is_symlink(resolved)
             ? resolve_links(resolved.parent_path() / fs::read_symlink(resolved))
             : resolved;
}

}  // namespace

File::File(const std::string& path, int flags, std::string name)
    : name_(std::move(name)),
      descriptor_(open(checked_path(path).c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw_file_error("open", name_);
}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) throw_file_error("read", name_);
  if (!S_ISREG(status.st_mode)) throw ValueError("'", name_, "' is not a regular file.");
  return status.st_size;
}

void File::read(void* data, int64_t count) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t bytes_read = ::read(descriptor_, static_cast<char*>(data) + done, count - done);
    if (bytes_read == 0)
      throw RuntimeError("'", name_, "' became shorter while it was being read.");
    if (bytes_read < 0 && errno != EINTR) throw_file_error("read", name_);
    if (bytes_read > 0) done += bytes_read;
  }
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw_file_error("write", name_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void File::sync() const {
  if (fsync(descriptor_) != 0) throw_file_error("write", name_);
}

void replace_file(const std::string& path, const std::function<void(const File&)>& write) try {
  const fs::path target = resolve_links(checked_path(path)), folder = target.parent_path();
  const fs::file_status previous = fs::status(target);
  if (fs::exists(previous) && !fs::is_regular_file(previous)) {
    throw ValueError("'", path, "' is not a regular file.");
  }

  std::random_device entropy;
  const fs::path temporary = folder / text(".pullback-", entropy(), entropy(), ".partial");
  const File file(temporary, O_WRONLY | O_CREAT | O_EXCL, path);
  try {
    if (fs::exists(previous)) fs::permissions(temporary, previous.permissions());
    write(file);
    file.sync();
    fs::rename(temporary, target);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  // The rename survives a power cut only once the folder is on disk too.
  File(folder, O_RDONLY | O_DIRECTORY, folder).sync();
} catch (const fs::filesystem_error& error) {
  throw_file_error("write", path, error.code());
}

}  // namespace pullback
