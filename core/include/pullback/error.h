// Errors, and the text that goes into them.
#pragma once

#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace pullback {

inline std::string to_text(std::string_view words) { return std::string(words); }
inline std::string to_text(const char* words) { return words; }
inline std::string to_text(const std::string& words) { return words; }
std::string to_text(double number);
template <std::integral T>
std::string to_text(T number) {
  return std::to_string(number);
}

/// Joins whatever has a `to_text`: words, numbers, shapes, dtypes, devices and tensors.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  ((joined += to_text(parts)), ...);
  return joined;
}

/// While it lives, errors on this thread start with `name`. The outermost one wins, so an op that
/// is composed of others is still reported as the function that the user called.
class Call {
 public:
  /// `name` is a string literal.
  explicit Call(const char* name);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// The name in force, or null.
  static const char* current();
  /// How many outermost calls this thread has begun. It tells one call from the next of that name.
  static std::uint32_t count();
  /// Allocates what this thread needs in order to throw, which the C library would otherwise do at
  /// the first error, and abort if that error is a lack of memory. Every `Call` does this.
  static void prepare_thread();

 private:
  bool outermost_;
};

/// The base of all that the library throws. The message is the current `Call`, then the parts.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(std::string_view first, const Parts&... rest)
      : std::runtime_error(with_call(text(first, rest...))) {}

 private:
  static std::string with_call(const std::string& message);
};

/// A wrong shape or argument.
struct ValueError : Error {
  using Error::Error;
};
/// A wrong dtype.
struct TypeError : Error {
  using Error::Error;
};
/// An index out of range.
struct IndexError : Error {
  using Error::Error;
};
/// A size that overflows or cannot be allocated.
struct MemoryError : Error {
  using Error::Error;
};
/// A device that is missing or has failed, or a misused tape.
struct RuntimeError : Error {
  using Error::Error;
};

}  // namespace pullback
