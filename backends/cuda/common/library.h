// Loads NVIDIA's libraries when they are first needed, so that the back end loads without them.
#pragma once

#include <dlfcn.h>

#include "pullback/error.h"

namespace pullback::cuda {

class Library {
 public:
  /// `advice` tells the user what to do if the file is missing. It is never unloaded.
  Library(const char* file, const char* advice) : handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw RuntimeError(file, " did not load (", dlerror(), "). ", advice);
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw RuntimeError("one of NVIDIA's libraries is too old: ", dlerror());
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_;
};

}  // namespace pullback::cuda
