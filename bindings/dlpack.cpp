// Exports and imports tensors through DLPack, in both version 1 and the unversioned form before it.
#include "bindings/define.h"
#include "bindings/foreign.h"
#include "core/backend.h"
#include "core/loop.h"
#include "core/streams.h"

namespace pullback::python {
namespace {

// ---- The protocol's binary layout, with the names and values of dlpack.h ----

enum DeviceType : int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };
enum TypeCode : std::uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  ieee = 2,
  bfloat = 4,
  boolean = 6
};
enum Flag : std::uint64_t { read_only = 1, is_copied = 2 };
/// As `__dlpack__`'s `stream`, this says that the consumer sees to the order of work itself.
constexpr Stream no_synchronization = -1;

struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct DLManagedTensor {
  static constexpr const char *capsule_name = "dltensor", *used_capsule_name = "used_dltensor";
  DLTensor tensor;
  void* context;
  void (*deleter)(DLManagedTensor*);
};

struct DLManagedTensorVersioned {
  static constexpr const char *capsule_name = "dltensor_versioned",
                              *used_capsule_name = "used_dltensor_versioned";
  std::uint32_t major = 1, minor = 0;
  void* context;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags;
  DLTensor tensor;
};

/// In the order of `Encoding::Kind`.
constexpr std::array<std::uint8_t, 5> type_codes{boolean, signed_int, unsigned_int, ieee, bfloat};

/// DLPack's (device type, device number).
std::pair<int32_t, int32_t> to_dlpack_device(Device device) {
  return {device.is_cpu() ? cpu : cuda, device.index()};
}

Device from_dlpack_device(int64_t type, int64_t id) {
  if (type == cpu || type == cuda_host) return {};
  if (type == cuda || type == cuda_managed) return Device::cuda(static_cast<int>(id));
  throw py::buffer_error(text("DLPack's device type ", type, " is neither the CPU nor CUDA."));
}

// ---- Export ----

/// A consumer may drop a tensor while work on its own stream still reads it. That stream may not
/// even exist any more, so before the buffer can be reused, the host waits for the whole GPU.
void wait_for_consumer(Device gpu) noexcept {
  try {
    backend_for(gpu).synchronize(gpu.index());
  } catch (const std::exception&) {
    return;  // The GPU has failed, or the process is ending. Nothing will reuse the buffer.
  }
}

/// A capsule that shares the array's memory. `Managed` is one of the two managed tensor structs.
/// `consumer` is the stream that will read it, unless that is known to need no waiting for.
template <class Managed>
py::object export_as(const Array& array, bool copied, std::optional<Stream> consumer = {}) {
  struct Export {
    Array array;
    Shape strides;
    std::optional<Stream> consumer;
    Managed managed{};
  };
  std::unique_ptr<Export> owned(new Export{array, dense_strides(array.shape()), consumer});
  Managed& managed = owned->managed;
  managed.context = owned.get();
  managed.deleter = [](Managed* self) {
    const std::unique_ptr<Export> dropped(static_cast<Export*>(self->context));
    const Device device = dropped->array.device();
    if (dropped->consumer && dropped->consumer != own_stream(device)) wait_for_consumer(device);
  };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.flags = copied ? is_copied : read_only;
  }
  managed.tensor = {.data = owned->array.mutable_data(),
                    .device_type = to_dlpack_device(array.device()).first,
                    .device_id = array.device().index(),
                    .ndim = array.shape().rank(),
                    .code = type_codes[Encoding::of(array.dtype()).kind],
                    .bits = static_cast<std::uint8_t>(8 * item_size(array.dtype())),
                    .lanes = 1,
                    .shape = owned->array.shape().begin(),
                    .strides = owned->strides.begin()};
  // A consumer renames the capsule, and from then on it is the one to call the deleter.
  py::object exported =
      steal_or_throw(PyCapsule_New(&managed, Managed::capsule_name, [](PyObject* capsule) {
        if (PyCapsule_IsValid(capsule, Managed::capsule_name) == 0) return;
        auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::capsule_name));
        unused->deleter(unused);
      }));
  std::ignore = owned.release();
  return exported;
}

bool is_valid_stream(int64_t stream, Device device) {
  if (stream == no_synchronization) return true;
  return !device.is_cpu() && stream > 0;  // The protocol forbids 0, as ambiguous.
}

/// `__dlpack__`. Its tuples are read as Pairs, so `h` is their first item and `w` their second.
py::object to_dlpack(py::handle self, std::optional<int64_t> stream,
                     const std::optional<Pair>& max_version, const std::optional<Pair>& dl_device,
                     std::optional<bool> copy) {
  const Call call("__dlpack__");
  Array array = read<Tensor>({self, "self"}).array();
  const Device device = dl_device ? from_dlpack_device(dl_device->h, dl_device->w) : array.device();
  const bool copied = copy == true || device != array.device();
  if (copied && copy == false) {
    throw py::buffer_error(text("__dlpack__: ", array, " needs a copy to reach ", device, "."));
  }
  if (stream && !is_valid_stream(*stream, device)) {
    throw ValueError("stream ", *stream, " has no meaning on ", device, ". Pass None.");
  }
  if (copied) array = copy_to_tensor(self, "self", {}, device).array();
  std::optional<Stream> consumer;
  if (!device.is_cpu()) {
    consumer = stream.value_or(default_stream);
    if (const Stream ours = get_stream(device); consumer != ours && stream != no_synchronization) {
      backend_for(device).order_streams(device.index(), ours, *consumer);
    }
  }
  note_host_read(array.dtype());
  return max_version && max_version->h >= 1
             ? export_as<DLManagedTensorVersioned>(array, copied, consumer)
             : export_as<DLManagedTensor>(array, copied, consumer);
}

// ---- Import ----

Foreign describe_elements(const DLTensor& tensor) {
  const Device device = from_dlpack_device(tensor.device_type, tensor.device_id);
  backend_for(device);
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw ValueError("the DLPack capsule has no shape. Have its owner make a plain copy.");
  }
  const auto kind =
      std::find(type_codes.begin(), type_codes.end(), tensor.code) - type_codes.begin();
  const Encoding encoding{static_cast<Encoding::Kind>(kind), tensor.bits / 8};
  if (kind == std::ssize(type_codes) || tensor.lanes != 1 || tensor.bits % 8 != 0 ||
      !encoding.dtype()) {
    throw TypeError("no dtype holds DLPack's type ", tensor.code, " of ", tensor.bits,
                    " bits. Convert the source to a real float or a signed integer.");
  }
  const Shape shape(std::span(tensor.shape, tensor.ndim));
  const void* data = tensor.data != nullptr
                         ? static_cast<const std::byte*>(tensor.data) + tensor.byte_offset
                         : nullptr;
  if (tensor.strides == nullptr) return Foreign::dense(data, shape, encoding, device);
  return Foreign::strided(data, shape, Shape(std::span(tensor.strides, tensor.ndim)), encoding,
                          device);
}

/// Takes over a capsule's tensor, and marks the capsule as used.
template <class Managed>
ForeignArray consume(py::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule_name));
  const py::capsule owner(managed, [](void* owned) {
    auto* taken = static_cast<Managed*>(owned);
    if (taken->deleter != nullptr) taken->deleter(taken);
  });
  PyCapsule_SetName(capsule.ptr(), Managed::used_capsule_name);
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    if (managed->major != 1) {
      throw py::buffer_error(text("DLPack ", managed->major, " is not known; version 1 is."));
    }
  }
  return {describe_elements(managed->tensor), shared_reference(owner)};
}

py::object request_capsule(py::handle source, const char* name) {
  // A mock or a tracing proxy has every method, so check the result and not just the attribute.
  const py::object device_method = py::getattr(source, "__dlpack_device__", py::none());
  const py::object device_pair = device_method.is_none() ? device_method : device_method();
  if (!is_list_or_tuple(device_pair) || py::len(device_pair) != 2) {
    throw TypeError(name, " must be a tensor, an array or numbers, but is ",
                    describe_object(source), ".");
  }
  const auto item = [&](int i) {
    return read<int64_t>({py::object(device_pair[py::int_(i)]), "its device"});
  };
  py::dict options;
  // The number is read only for a GPU, because Paddle gives None as the CPU's.
  if (!from_dlpack_device(item(0), 0).is_cpu()) {
    options["stream"] = get_stream(from_dlpack_device(item(0), item(1)));
  }
  try {
    return source.attr("__dlpack__")(py::arg("max_version") = py::make_tuple(1, 0), **options);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return source.attr("__dlpack__")(**options);  // Older producers do not know max_version.
}

const Bindings bindings([](py::module_&) {
  def(tensor_class(),
      "__dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None)",
      "A DLPack capsule that shares the elements. The consumer must not write to them.", to_dlpack);
  def(tensor_class(), "__dlpack_device__(self) -> tuple[int, int]",
      "DLPack's device type and number.",
      [](const Tensor& x) { return to_dlpack_device(x.device()); });
});

}  // namespace

py::object export_dlpack(const Array& array) {
  return export_as<DLManagedTensor>(array, /*copied=*/false);
}

ForeignArray import_dlpack(py::handle source, const char* name) {
  const py::object capsule = PyCapsule_CheckExact(source.ptr())
                                 ? py::reinterpret_borrow<py::object>(source)
                                 : request_capsule(source, name);
  if (PyCapsule_IsValid(capsule.ptr(), DLManagedTensorVersioned::capsule_name) != 0) {
    return consume<DLManagedTensorVersioned>(capsule);
  }
  if (PyCapsule_IsValid(capsule.ptr(), DLManagedTensor::capsule_name) != 0) {
    return consume<DLManagedTensor>(capsule);
  }
  if (!PyCapsule_CheckExact(capsule.ptr())) {
    throw TypeError(name, " must give a capsule from __dlpack__, but its result is ",
                    describe_object(capsule), ".");
  }
  throw ValueError("the capsule is not DLPack's, or has been used already. Export it again.");
}

}  // namespace pullback::python
