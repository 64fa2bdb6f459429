// Emulated device memory. Each buffer has its own pages, whose protection catches stray accesses.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/environment.h"
#include "tests/cuda/emulation/machine.h"

namespace emulation {

struct Buffer {
  unsigned char* pages;
  size_t page_bytes, bytes;
  int device;
  bool poisoned = false;

  unsigned char* data() const { return pages + page_bytes - bytes; }
};

namespace {

const size_t page_size = sysconf(_SC_PAGESIZE);
/// Mappings up to this size are kept for reuse, which spares most tests their page faults.
constexpr size_t max_spare_bytes = 1 << 16;

struct Memory {
  std::map<std::uintptr_t, Buffer> by_end;
  std::map<size_t, std::vector<unsigned char*>> spares;
  size_t used[device_count] = {};
};
Memory& memory = *new Memory;  // never destroyed, since a static tensor may be freed later

Buffer* find(std::uintptr_t address) {
  const auto next = memory.by_end.upper_bound(address);
  if (next == memory.by_end.end() || address < next->first - next->second.bytes) return nullptr;
  return &next->second;
}

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

size_t capacity() {
  return size_t{1 << 20} *
         pullback::environment_number("PULLBACK_EMULATED_MB", 1, 1 << 20).value_or(8192);
}

void* allocate(size_t bytes) {
  static const size_t limit = capacity();
  size_t& used = memory.used[current_device()];
  if (bytes > limit - used) return nullptr;
  Buffer buffer{nullptr, (bytes + page_size - 1) / page_size * page_size, bytes, current_device()};
  if (auto& spares = memory.spares[buffer.page_bytes]; !spares.empty()) {
    buffer.pages = spares.back();
    spares.pop_back();
  } else {
    void* mapping = mmap(nullptr, buffer.page_bytes + 2 * page_size, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    buffer.pages = static_cast<unsigned char*>(mapping) + page_size;
  }
  used += bytes;
  return memory.by_end.emplace(address_of(buffer.data() + bytes), buffer).first->second.data();
}

void release(void* data) {
  const Buffer* found = find(address_of(data));
  require(found != nullptr && found->data() == data, "cudaFree of what cudaMalloc did not give");
  const Buffer buffer = *found;
  memory.by_end.erase(address_of(data) + buffer.bytes);
  memory.used[buffer.device] -= buffer.bytes;
  if (buffer.page_bytes <= max_spare_bytes) {
    memory.spares[buffer.page_bytes].push_back(buffer.pages);
  } else {
    munmap(buffer.pages - page_size, buffer.page_bytes + 2 * page_size);
  }
}

ScopedAccess::~ScopedAccess() {
  for (const Buffer* buffer : opened_) mprotect(buffer->pages, buffer->page_bytes, PROT_NONE);
}

void ScopedAccess::open(const void* first, size_t bytes) {
  Buffer* buffer = find(address_of(first));
  require(buffer != nullptr, "a pointer is not to device memory");
  require(buffer->device == device_, "a pointer is to another device's memory");
  require(address_of(first) + bytes <= address_of(buffer->data()) + buffer->bytes,
          "an operand runs past the end of its buffer");
  if (std::find(opened_.begin(), opened_.end(), buffer) != opened_.end()) return;
  require(mprotect(buffer->pages, buffer->page_bytes, PROT_READ | PROT_WRITE) == 0,
          "the emulation has too many buffers for vm.max_map_count");
  opened_.push_back(buffer);
  if (!std::exchange(buffer->poisoned, true))
    std::memset(buffer->pages, poison, buffer->page_bytes);
}

void ScopedAccess::open_pointers(std::span<std::byte> parameter) {
  for (size_t offset = 0; offset + sizeof(void*) <= parameter.size(); offset += sizeof(void*)) {
    void* pointer = nullptr;
    std::memcpy(&pointer, &parameter[offset], sizeof pointer);
    // Addresses lie between 2^40 and 2^48. Sizes are smaller, and floats and negatives are larger.
    const std::uintptr_t address = address_of(pointer);
    if (address >> 40 == 0 || address >> 48 != 0) continue;
    if (const Buffer* buffer = find(address); buffer != nullptr && buffer->device == device_) {
      open(pointer, 1);
    } else if (msync(static_cast<char*>(pointer) - address % page_size, page_size, MS_ASYNC) == 0) {
      // msync shows that it is mapped. Setting bits 48 to 55 makes the address invalid.
      parameter[offset + 6] = std::byte{poison};
    }
  }
}

void ScopedAccess::check_margins() const {
  static const auto& all_poison = *new std::vector<unsigned char>(page_size, poison);
  for (const Buffer* buffer : opened_) {
    require(std::memcmp(buffer->pages, all_poison.data(), buffer->page_bytes - buffer->bytes) == 0,
            "a kernel wrote before the start of a buffer");
  }
}

std::vector<std::span<unsigned char>> ScopedAccess::buffers() const {
  std::vector<std::span<unsigned char>> all;
  all.reserve(opened_.size());
  for (const Buffer* buffer : opened_) all.emplace_back(buffer->data(), buffer->bytes);
  return all;
}

}  // namespace emulation
