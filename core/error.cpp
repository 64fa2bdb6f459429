#include "pullback/error.h"

#include <charconv>
#include <exception>

namespace pullback {
namespace {
thread_local const char* current_call = nullptr;
thread_local std::uint32_t calls_begun = 0;
thread_local bool prepared = false;
}  // namespace

std::string to_text(double number) {
  constexpr int precision = 6;  // significant digits, as printf's %g gives
  char digits[32];
  char* end =
      std::to_chars(digits, std::end(digits), number, std::chars_format::general, precision).ptr;
  return {digits, end};
}

Call::Call(const char* name) : outermost_(current_call == nullptr) {
  if (!outermost_) return;
  current_call = name;
  ++calls_begun;
  if (!prepared) prepare_thread();
}

// Thread-local storage is allocated when it is first touched. This touches the library's own, and
// through `uncaught_exceptions` that of the C++ runtime. The comparison is always true.
void Call::prepare_thread() { prepared = std::uncaught_exceptions() >= 0; }

Call::~Call() {
  if (outermost_) current_call = nullptr;
}

const char* Call::current() { return current_call; }
std::uint32_t Call::count() { return calls_begun; }

std::string Error::with_call(const std::string& message) {
  return current_call != nullptr ? text(current_call, ": ", message) : message;
}

}  // namespace pullback
