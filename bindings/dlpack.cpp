// Exchange through DLPack, in its versioned form and the one before that.
#include "bindings/define.h"
#include "bindings/foreign.h"
#include "core/backend.h"
#include "core/loop.h"

namespace pullback::python {
namespace {

// ---- The protocol's binary layout ----

enum DeviceType : int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };
enum TypeCode : std::uint8_t {
  signed_int = 0,
  unsigned_int = 1,
  ieee = 2,
  bfloat = 4,
  boolean = 6
};
enum Flag : std::uint64_t { read_only = 1, is_copied = 2 };
constexpr std::intptr_t legacy_stream = 1, no_ordering = -1;

struct Description {
  void* data;
  int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char *fresh = "dltensor", *used = "used_dltensor";
  Description tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *fresh = "dltensor_versioned", *used = "used_dltensor_versioned";
  std::uint32_t major = 1, minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Description tensor;
};

/// In the order of `Encoding::Kind`.
constexpr std::array<std::uint8_t, 5> type_codes{boolean, signed_int, unsigned_int, ieee, bfloat};

std::pair<int32_t, int32_t> place_of(Device device) {
  return {device.is_cpu() ? cpu : cuda, device.index()};
}

Device device_at(int64_t type, int64_t id) {
  if (type == cpu || type == cuda_host) return {};
  if (type == cuda || type == cuda_managed) return Device::cuda(static_cast<int>(id));
  throw py::buffer_error(text("DLPack's device type ", type, " is neither the CPU nor CUDA."));
}

// ---- Export ----

template <class Managed>
py::object export_as(const Array& array, bool copied) {
  struct Held {
    Array array;
    Shape strides;
    Managed managed{};
  };
  std::unique_ptr<Held> held(new Held{array, dense_strides(array.shape())});
  Managed& managed = held->managed;
  managed.context = held.get();
  managed.deleter = [](Managed* self) { delete static_cast<Held*>(self->context); };
  if constexpr (std::is_same_v<Managed, Versioned>) managed.flags = copied ? is_copied : read_only;
  managed.tensor = {.data = held->array.mutable_data(),
                    .device_type = place_of(array.device()).first,
                    .device_id = array.device().index(),
                    .ndim = array.shape().rank(),
                    .code = type_codes[Encoding::of(array.dtype()).kind],
                    .bits = static_cast<std::uint8_t>(8 * item_size(array.dtype())),
                    .lanes = 1,
                    .shape = held->array.shape().begin(),
                    .strides = held->strides.begin()};
  // A consumer renames the capsule, and from then on it is the one to call the deleter.
  py::object exported = owned(PyCapsule_New(&managed, Managed::fresh, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::fresh) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::fresh));
    unused->deleter(unused);
  }));
  std::ignore = held.release();
  return exported;
}

py::object to_dlpack(py::handle self, std::optional<int64_t> stream,
                     const std::optional<Pair>& max_version, const std::optional<Pair>& dl_device,
                     std::optional<bool> copy) {
  const Call call("__dlpack__");
  Array array = read<Tensor>({self, "self"}).array();
  const Device device = dl_device ? device_at(dl_device->h, dl_device->w) : array.device();
  const bool copied = copy == true || device != array.device();
  if (copied && copy == false) {
    throw py::buffer_error(text("__dlpack__: ", array, " needs a copy to reach ", device, "."));
  }
  if (stream && (device.is_cpu() ? stream != no_ordering : stream == 0 || stream < no_ordering)) {
    throw ValueError("stream ", *stream, " has no meaning on ", device, ". Pass None.");
  }
  if (copied) array = copy_of(self, "self", {}, device).array();
  if (!device.is_cpu() && stream && stream != no_ordering && stream != legacy_stream) {
    backend_for(device).hand_over(device.index(), *stream);
  }
  note_host_read(array.dtype());
  return max_version && max_version->h >= 1 ? export_as<Versioned>(array, copied)
                                            : export_as<Legacy>(array, copied);
}

// ---- Import ----

Foreign elements_of(const Description& tensor) {
  const Device device = device_at(tensor.device_type, tensor.device_id);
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

template <class Managed>
Source consume(py::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::fresh));
  const py::capsule owner(managed, [](void* held) {
    auto* taken = static_cast<Managed*>(held);
    if (taken->deleter != nullptr) taken->deleter(taken);
  });
  PyCapsule_SetName(capsule.ptr(), Managed::used);
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) {
      throw py::buffer_error(text("DLPack ", managed->major, " is not known; version 1 is."));
    }
  }
  return {elements_of(managed->tensor), share(owner)};
}

py::object capsule_of(py::handle source, const char* name) {
  // A tracer's proxy or a mock has every method, and gives another of its kind from each.
  const py::object ask = py::getattr(source, "__dlpack_device__", py::none());
  const py::object place = ask.is_none() ? ask : ask();
  if (!(PyTuple_Check(place.ptr()) || PyList_Check(place.ptr())) || py::len(place) != 2) {
    throw TypeError(name, " must be a tensor, an array or numbers, but is ", kind_of(source), ".");
  }
  // Only the device's type is read here. Paddle gives None as the CPU's number.
  const py::object type = place[py::int_(0)];
  py::dict options;
  if (!device_at(read<int64_t>({type, "its device"}), 0).is_cpu())
    options["stream"] = legacy_stream;
  try {
    return source.attr("__dlpack__")(py::arg("max_version") = py::make_tuple(1, 0), **options);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return source.attr("__dlpack__")(**options);  // a producer from before version 1
}

const Bindings bindings([](py::module_&) {
  def(tensor_class(),
      "__dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None)",
      "A DLPack capsule that shares the elements. The consumer must not write to them.", to_dlpack);
  def(tensor_class(), "__dlpack_device__(self) -> tuple[int, int]",
      "DLPack's device type and number.", [](const Tensor& x) { return place_of(x.device()); });
});

}  // namespace

Source dlpack_source(py::handle source, const char* name) {
  const py::object capsule = PyCapsule_CheckExact(source.ptr())
                                 ? py::reinterpret_borrow<py::object>(source)
                                 : capsule_of(source, name);
  if (PyCapsule_IsValid(capsule.ptr(), Versioned::fresh) != 0) return consume<Versioned>(capsule);
  if (PyCapsule_IsValid(capsule.ptr(), Legacy::fresh) != 0) return consume<Legacy>(capsule);
  if (!PyCapsule_CheckExact(capsule.ptr())) {
    throw TypeError(name, " must give a capsule from __dlpack__, but its result is ",
                    kind_of(capsule), ".");
  }
  throw ValueError("the capsule is not DLPack's, or has been used already. Export it again.");
}

}  // namespace pullback::python
