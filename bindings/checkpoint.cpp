// Binds `save` and `load`.
#include "pullback/checkpoint.h"

#include "bindings/define.h"

namespace pullback::python {
namespace {

/// Calls `body` with the encoded path, without the GIL. A FileError becomes Python's OSError.
template <class Body>
auto with_file(py::handle path, const Body& body) {
  const py::module_ os = py::module_::import("os");
  const py::object name = os.attr("fspath")(path);
  const auto bytes = os.attr("fsencode")(name).cast<std::string>();
  try {
    const GilRelease no_gil;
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
    throw TypeError("tensors must be a dict, but is ", describe_object(tensors), ".");
  }
  std::vector<std::string> names;
  for (const py::handle name : tensors) names.push_back(read<std::string>({name, "each name"}));
  // Converting one value at a time means that a dict of NumPy arrays is never copied all at once.
  const auto tensor_named = [&](const std::string& name) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const py::object value = tensors[py::str(name)];
    return read<Tensor>({value, text("'", name, "'").c_str()});
  };
  with_file(path, [&](const std::string& file) { save_each(names, tensor_named, file); });
}

const Bindings bindings([](py::module_& m) {
  def(m, "save(tensors, path)",
      "Writes `tensors`, a dict from names to tensors or arrays, to `path` as a safetensors\n"
      "file.\n\n"
      "The file is replaced in one step, once all of it is on disk. A save that fails or is\n"
      "killed therefore leaves the previous file whole.",
      save_mapping);
  def(m, "load(path, device='cpu') -> dict[str, Tensor]",
      "Reads a safetensors file as a dict from names to tensors on `device`.\n\n"
      "Narrow and unsigned integers widen. A damaged file raises ValueError before any tensor\n"
      "is allocated.",
      [](py::handle path, Device device) {
        return with_file(path, [&](const std::string& file) { return load(file, device); });
      });
});

}  // namespace
}  // namespace pullback::python
