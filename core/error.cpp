#include "pullback/error.h"

#include <charconv>
#include <exception>

namespace pullback {
namespace {
thread_local const char* current_call = nullptr;
thread_local bool prepared = false;
}  // namespace

std::string to_text(double number) {
  char digits[32];
  return {digits,
          std::to_chars(digits, std::end(digits), number, std::chars_format::general, 6).ptr};
}

Call::Call(const char* name) : outermost_(current_call == nullptr) {
  if (!outermost_) return;
  current_call = name;
  if (!prepared) prepare_thread();
}

// Both this library and the C++ runtime get their thread-local storage when it is first touched.
void Call::prepare_thread() { prepared = std::uncaught_exceptions() >= 0; }

Call::~Call() {
  if (outermost_) current_call = nullptr;
}

const char* Call::current() { return current_call; }

std::string Error::with_call(const std::string& message) {
  return current_call != nullptr ? text(current_call, ": ", message) : message;
}

}  // namespace pullback
