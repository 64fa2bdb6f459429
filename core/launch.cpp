// Sends each kernel to its device's back end.
#include "core/kernels.h"

namespace pullback {
namespace {

#define PULLBACK_FIND_SLOT(Kernel) \
  auto slot_for(const KernelTable& table, const kernel::Kernel&) { return table.run_##Kernel; }
PULLBACK_KERNELS(PULLBACK_FIND_SLOT)

}  // namespace

template <class Kernel>
void launch(Device device, const Kernel& k) {
  const Backend& backend = backend_for(device);
  if (!device.is_cpu()) backend.activate(device.index());
  slot_for(*backend.kernels, k)(k);
}

#define PULLBACK_INSTANTIATE(Kernel) template void launch(Device, const kernel::Kernel&);
PULLBACK_KERNELS(PULLBACK_INSTANTIATE)

}  // namespace pullback
