// Checkpoints.
#include "pullback/checkpoint.h"

#include "bindings/define.h"

namespace pullback::python {
namespace {

/// Runs `body(the path's bytes)` without the GIL. A refusal by the system becomes an OSError.
template <class Body>
auto with_file(py::handle path, const Body& body) {
  const py::module_ os = py::module_::import("os");
  const py::object name = os.attr("fspath")(path);
  const auto bytes = os.attr("fsencode")(name).cast<std::string>();
  try {
    const Unlocked unlocked;
    return body(bytes);
  } catch (const FileError& error) {
    errno = error.code.value();
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, name.ptr());
    throw py::error_already_set();
  }
}

void save_mapping(py::handle tensors, py::handle path) {
  const Call call("save");
  if (!py::isinstance(tensors, py::module_::import("collections.abc").attr("Mapping"))) {
    throw TypeError("tensors must be a dict, but is ", kind_of(tensors), ".");
  }
  std::vector<std::string> names;
  for (const py::handle name : tensors) names.push_back(read<std::string>({name, "each name"}));
  const auto tensor_named = [&](const std::string& name) {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const py::object value = tensors[py::str(name)];
    return read<Tensor>({value, text("'", name, "'").c_str()});
  };
  with_file(path, [&](const std::string& file) { save_each(names, tensor_named, file); });
}

const Bindings bindings([](py::module_& m) {
  def(m, "save(tensors, path)",
      "Writes a dict of tensors or arrays as a safetensors file.\n\n"
      "The file is replaced in one step, once all of it is on disk: a save that is killed or "
      "fails\n"
      "leaves the previous file whole.",
      save_mapping);
  def(m, "load(path, device='cpu') -> dict[str, Tensor]",
      "The tensors of a safetensors file, by name. Narrow and unsigned integers widen.\n\n"
      "A damaged file is a ValueError, raised before any tensor is allocated.",
      [](py::handle path, Device device) {
        return with_file(path, [&](const std::string& file) { return load(file, device); });
      });
});

}  // namespace
}  // namespace pullback::python
