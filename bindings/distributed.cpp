// Binds data-parallel training, which pullback/distributed.py wraps.
#include "pullback/distributed.h"

#include "bindings/define.h"

namespace pullback::python {

using distributed::Group;

PULLBACK_READER(Group, "tuple[int, int, Any]");

/// Reads (rank, size, all_reduce), where all_reduce takes a writable buffer and a dtype's name.
Group Reader<Group>::read(const Argument& argument) {
  const auto [rank, size, callback] = argument.value.cast<std::tuple<int, int, py::object>>();
  return {rank, size,
          [all_reduce = shared_reference(callback)](void* data, int count, DType dtype) {
            const py::gil_scoped_acquire gil;
            py::handle(all_reduce.get())(
                py::memoryview::from_memory(data, count * item_size(dtype)), to_text(dtype));
          }};
}

namespace {

const Bindings bindings([](py::module_& m) {
  def(m, "_broadcast_parameters(params, group)", "", distributed::broadcast_parameters);
  def(m, "_average_gradients(params, group)", "", distributed::average_gradients);
  def(m, "_has_launcher() -> bool", "", distributed::has_launcher);
  def(m, "_check_world_size(size)", "",
      [](int64_t size) { distributed::check_world_size(static_cast<int>(size)); });
  def(m, "_leave(group) -> bool", "", distributed::leave);
});

}  // namespace
}  // namespace pullback::python
