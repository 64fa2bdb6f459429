// Device names, and the loading of back ends from beside this library.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "core/backend.h"
#include "core/streams.h"
#include "pullback/error.h"

namespace pullback {
namespace {

// Resolved while this library loads, because the working directory may change later.
const std::filesystem::path library_folder = [] {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&backend_for), &info);
  return std::filesystem::absolute(info.dli_fname).parent_path();
}();

const Backend& load(const std::filesystem::path& file) {
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "pullback_backend") : nullptr;
  if (entry == nullptr) throw RuntimeError("a back end did not load: ", dlerror(), ".");
  return *reinterpret_cast<decltype(&pullback_backend)>(entry)();
}

/// The builds of the CPU back end that this processor can run, best last.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"baseline"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    sets.emplace_back("avx2");
  }
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    sets.emplace_back("avx512");
  }
#endif
  return sets;
}

std::filesystem::path cpu_library(const std::string& set) {
  return library_folder / ("libpullback_cpu_" + set + ".so");
}

/// The build that PULLBACK_CPU names, or else the best one that was built.
const Backend& load_cpu() {
  std::vector<std::string> sets = instruction_sets();
  const char* wanted = std::getenv("PULLBACK_CPU");
  if (wanted == nullptr || *wanted == 0) {
    while (sets.size() > 1 && !std::filesystem::exists(cpu_library(sets.back()))) sets.pop_back();
    return load(cpu_library(sets.back()));
  }
  if (std::find(sets.begin(), sets.end(), wanted) == sets.end()) {
    std::string choices;
    for (const std::string& choice : sets) choices += " " + choice;
    throw RuntimeError("PULLBACK_CPU is '", wanted, "', but this processor runs only:", choices,
                       ".");
  }
  return load(cpu_library(wanted));
}

struct Gpus {
  const Backend& backend;
  int count;
};

Gpus load_cuda() {
  const char* replacement = std::getenv("PULLBACK_CUDA_BACKEND");
  const std::filesystem::path file = replacement != nullptr && *replacement != 0
                                         ? replacement
                                         : library_folder / "libpullback_cuda.so";
  if (!std::filesystem::exists(file)) {
    throw RuntimeError(
        "cuda is not available: ", file.string(),
        " is missing. Build pullback with the CUDA toolkit's nvcc on PATH, and run it "
        "where there is an NVIDIA GPU and its driver.");
  }
  const Backend& backend = load(file);
  return {backend, backend.device_count()};
}

const Gpus& gpus() {
  static const Gpus loaded = load_cuda();
  return loaded;
}

}  // namespace

const Backend& backend_for(Device device) {
  if (device.is_cpu()) {
    // Not behind a lock, which a forked child could find held. Loading twice does no harm.
    static constinit std::atomic<const Backend*> cpu = nullptr;
    if (cpu == nullptr) cpu = &load_cpu();
    return *cpu;
  }
  if (device.index() >= gpus().count) {
    throw RuntimeError("there is no device ", device, ": the last is ",
                       Device::cuda(gpus().count - 1), ".");
  }
  return gpus().backend;
}

Device::Device(std::string_view name) {
  if (name == "cpu") return;
  gpu_ = 0;
  if (name == "cuda") return;
  if (name.starts_with("cuda:")) {
    const char *digits = name.data() + name.find(':') + 1, *end = name.data() + name.size();
    const auto [parsed_to, error] = std::from_chars(digits, end, gpu_);
    if (error == std::errc() && parsed_to == end && gpu_ >= 0) return;
  }
  throw ValueError("device must be 'cpu', 'cuda' or 'cuda:N', but is '", name, "'.");
}

Device Device::cuda(int index) { return text("cuda:", index); }

std::string to_text(Device device) {
  if (device.is_cpu()) return "cpu";
  return device.index() == 0 ? "cuda" : text("cuda:", device.index());
}

std::vector<Device> devices() {
  std::vector<Device> found{Device()};
  // A back end from elsewhere, such as the tests' emulation, is not known to be a GPU.
  if (std::getenv("PULLBACK_CUDA_BACKEND") != nullptr) return found;
  try {
    for (int index = 0; index < gpus().count; ++index) found.push_back(Device::cuda(index));
  } catch (const RuntimeError&) {
    // Having no GPU is not an error here. Asking for "cuda" gives the reason.
  }
  return found;
}

std::string device_name(Device device) { return backend_for(device).device_name(device.index()); }

void synchronize(Device device) {
  const Call call("synchronize");
  backend_for(device).synchronize(device.index());
  if (!device.is_cpu()) drop_finished_owners();
}

}  // namespace pullback
