// The entry point of the compiled module, with its exception translation and global settings.
#include "bindings/define.h"
#include "bindings/tensor_type.h"

namespace pullback::python {
namespace {

/// A message may quote a file's name or its contents, which need not be UTF-8.
void set_error(PyObject* type, const Error& error) {
  const std::string_view message = error.what();
  py::set_error(
      type, steal_or_throw(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace")));
}

void translate_exception(std::exception_ptr thrown) {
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
  def(m, "devices() -> list[str]", "The devices that can be used: 'cpu', and then each usable GPU.",
      devices);
  def(m, "device_name(device='cpu') -> str",
      "What runs the kernels of `device`: an instruction set such as 'avx2', or a GPU's name.",
      device_name);
  def(m, "synchronize(device)",
      "Waits until `device` has finished all the work that was queued on it.", [](Device device) {
        const GilRelease no_gil;
        synchronize(device);
      });
  def(m, "get_stream(device='cuda') -> int",
      "The handle of the CUDA stream that takes this thread's work on `device`. The default\n"
      "stream's is 1.",
      [](Device device) { return int64_t{get_stream(device)}; });
  def(m, "set_stream(stream, device='cuda')",
      "Sends this thread's later work on `device` to a CUDA stream, given by its handle: the\n"
      "`cuda_stream` of PyTorch's stream, the `ptr` of CuPy's, or 0 or 1 for the default "
      "stream.\n\n"
      "The stream is first made to wait for the work queued so far. Keep it alive until you have\n"
      "set another.",
      [](int64_t stream, Device device) { set_stream(stream, device); });
  def(m, "get_num_threads() -> int", "The number of threads that CPU kernels use.",
      get_num_threads);
  def(m, "set_num_threads(n)",
      "Sets the number of threads that CPU kernels use. Results do not depend on it.",
      [](int64_t n) {
        const GilRelease no_gil;
        set_num_threads(static_cast<int>(std::clamp<int64_t>(n, INT32_MIN, INT32_MAX)));
      });
  def(m, "live_bytes() -> int", "The number of bytes that tensors hold now, on all devices.",
      live_bytes);
  def(m, "empty_cache()", "Returns to the system the freed buffers that were being kept for reuse.",
      empty_cache);
}

}  // namespace

PYBIND11_MODULE(_core, m) {
  m.doc() = "The compiled part of pullback. Import its names from the package.";
  m.attr("__version__") = PULLBACK_VERSION;
  py::register_local_exception_translator(translate_exception);
  add_tensor_type(m);
  add_settings(m);
  for (const auto add : Bindings::all()) add(m);
  def(m, "_definitions()", "What write_stubs.py writes the stubs from.", describe_definitions);
  def(m, R"(_echo_defaults(pair=(1, 1), nested=[{0: 1, 2: 3}], *, words='\', ") -> =') -> Any)",
      "Returns its arguments. It lets a test check defaults that hold commas, brackets and quotes.",
      [](py::handle pair, py::handle nested, py::handle words) -> py::tuple {
        return py::make_tuple(pair, nested, words);
      });
}

}  // namespace pullback::python
