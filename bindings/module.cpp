// The module: its errors, its settings, and what the other files add.
#include "bindings/define.h"
#include "bindings/tensor_type.h"

namespace pullback::python {
namespace {

/// A message may quote a file's name or its contents, which need not be UTF-8.
void set_error(PyObject* type, const Error& error) {
  const std::string_view message = error.what();
  py::set_error(type, owned(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace")));
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const ValueError& error) {
    set_error(PyExc_ValueError, error);
  } catch (const TypeError& error) {
    set_error(PyExc_TypeError, error);
  } catch (const IndexError& error) {
    set_error(PyExc_IndexError, error);
  } catch (const MemoryError& error) {
    set_error(PyExc_MemoryError, error);
  } catch (const RuntimeError& error) {
    set_error(PyExc_RuntimeError, error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
}

void add_settings(py::module_& m) {
  def(m, "devices() -> list[str]", "'cpu', then every usable GPU.", devices);
  def(m, "device_name(device='cpu') -> str",
      "What runs a device's kernels: an instruction set such as 'avx2', or a GPU's name.",
      device_name);
  def(m, "synchronize(device)", "Waits for all work that was queued on the device.",
      [](Device device) {
        const Unlocked unlocked;
        synchronize(device);
      });
  def(m, "get_num_threads() -> int", "The number of threads that CPU kernels use.",
      get_num_threads);
  def(m, "set_num_threads(n)", "Sets the number of CPU threads. Results do not depend on it.",
      [](int64_t n) {
        const Unlocked unlocked;
        set_num_threads(static_cast<int>(std::clamp<int64_t>(n, INT32_MIN, INT32_MAX)));
      });
  def(m, "live_bytes() -> int", "The bytes that tensors hold now, on all devices.", live_bytes);
  def(m, "empty_cache()", "Returns cached buffers to the system.", empty_cache);
}

}  // namespace

PYBIND11_MODULE(_core, m) {
  m.doc() = "The compiled part of pullback. Import its names from the package.";
  m.attr("__version__") = PULLBACK_VERSION;
  py::register_local_exception_translator(translate);
  add_tensor_type(m);
  add_settings(m);
  for (const auto add : Bindings::all()) add(m);
  def(m, "_definitions()", "What the stubs are written from.", describe_definitions);
}

}  // namespace pullback::python
