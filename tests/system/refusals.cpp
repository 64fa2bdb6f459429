#include "tests/system/refusals.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <new>

namespace pullback::test {
namespace {

std::atomic<bool> armed = false, refuses_later = false;
std::atomic<std::int64_t> left = 0;

bool is_refused() {
  if (!armed) return false;
  const std::int64_t before = left--;
  return before == 0 || (before < 0 && refuses_later);
}

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

std::function<void(int)> on_fsync;

Refusal::Refusal(std::int64_t n, bool and_later) {
  left = n;
  refuses_later = and_later;
  armed = true;
}
Refusal::~Refusal() { armed = false; }
bool Refusal::happened() { return left < 0; }

}  // namespace pullback::test

using pullback::test::is_refused;
using pullback::test::original;

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return is_refused() ? nullptr : malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { free(memory); }
void operator delete(void* memory, size_t) noexcept { free(memory); }

// Tensors' buffers come from here.
int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = is_refused() ? nullptr : memalign(alignment, bytes);
  return *memory != nullptr ? 0 : ENOMEM;
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                   void* argument) noexcept {
  if (is_refused()) return EAGAIN;
  return original<decltype(pthread_create)>("pthread_create")(thread, attributes, run, argument);
}

int fsync(int descriptor) {
  if (pullback::test::on_fsync) pullback::test::on_fsync(descriptor);
  return original<decltype(fsync)>("fsync")(descriptor);
}
