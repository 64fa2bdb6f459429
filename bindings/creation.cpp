// Binds the functions that create tensors, and the Random class.
#include "pullback/creation.h"

#include "bindings/define.h"
#include "bindings/synchronized.h"
#include "bindings/tensor_type.h"
#include "pullback/random.h"

namespace pullback::python {

PULLBACK_CHOICES(Indexing, "'xy', 'ij'");

namespace {

using OptionalDType = std::optional<DType>;
using Generator = Synchronized<Random>;

DType or_float32(OptionalDType dtype) { return dtype.value_or(DType::float32); }

template <class Make>
py::object create_without_gil(bool requires_grad, const Make& make) {
  Tensor value;
  {
    const GilRelease no_gil;
    value = make();
  }
  return tensor_or_parameter(value, requires_grad);
}

template <Tensor (*make)(const Shape&, DType, Device)>
py::object create_filled(const Shape& shape, OptionalDType dtype, Device device,
                         bool requires_grad) {
  return create_without_gil(requires_grad, [&] { return make(shape, or_float32(dtype), device); });
}

py::object as_array(py::handle obj, OptionalDType dtype, std::optional<Device> device,
                    std::optional<bool> copy) {
  const Call call("asarray");
  const TensorObject* given = as_tensor_object(obj);
  if (given == nullptr && copy != false) {
    return to_python(copy_to_tensor(obj, "obj", dtype, device.value_or(Device())));
  }
  if (given == nullptr) {
    throw ValueError("copy=False needs a tensor, but obj is ", describe_object(obj),
                     ". Use from_dlpack to share the memory of an array.");
  }
  const Tensor x = given->current();
  const bool is_unchanged =
      dtype.value_or(x.dtype()) == x.dtype() && device.value_or(x.device()) == x.device();
  // The same object, so that a parameter stays one.
  if (is_unchanged && copy != true) return py::reinterpret_borrow<py::object>(obj);
  if (copy == false) throw ValueError("converting ", x, " takes a copy, but copy is False.");
  return create_without_gil(/*requires_grad=*/false, [&] {
    // Flipping no axis makes a recorded copy.
    return is_unchanged ? flip(x, Shape()) : asarray(x, dtype, device);
  });
}

void add_constructors(py::module_& m) {
  def(m, "asarray(obj, dtype=None, device=None, copy=None) -> Tensor",
      "`obj` as a tensor. A tensor keeps its tape, and is returned as it is unless `dtype` or\n"
      "`device` differs from its own. Anything else is copied, as by `tensor`.\n\n"
      "`copy=True` always copies, and `copy=False` raises `ValueError` if a copy is needed.",
      as_array);
  def(m, "zeros(shape, dtype=None, device='cpu', requires_grad=False) -> Tensor",
      "A tensor of zeros, float32 by default. With `requires_grad`, it is a parameter.",
      create_filled<zeros>);
  def(m, "ones(shape, dtype=None, device='cpu', requires_grad=False) -> Tensor",
      "A tensor of ones, float32 by default. With `requires_grad`, it is a parameter.",
      create_filled<ones>);
  def(m, "full(shape, fill_value, dtype=None, device='cpu', requires_grad=False) -> Tensor",
      "A tensor with the number `fill_value` in every element. By default it is bool, int64 or\n"
      "float32, according to that number's type. With `requires_grad`, it is a parameter.",
      [](const Shape& shape, Scalar value, OptionalDType dtype, Device device, bool requires_grad) {
        return create_without_gil(requires_grad, [&] { return full(shape, value, dtype, device); });
      });
  def(m, "zeros_like(x, dtype=None, device=None)",
      "Zeros with the shape of `x` and, by default, its dtype and device.", zeros_like);
  def(m, "ones_like(x, dtype=None, device=None)",
      "Ones with the shape of `x` and, by default, its dtype and device.", ones_like);
  def(m, "arange(start, stop=None, step=1, dtype=None, device='cpu')",
      "The vector `start, start + step, ...`, up to but not including `stop`. `arange(n)`\n"
      "counts from 0 to `n - 1`. By default it is int64 if all three are integers, and float32\n"
      "otherwise.",
      [](Scalar start, std::optional<Scalar> stop, Scalar step, OptionalDType dtype,
         Device device) {
        const GilRelease no_gil;
        return stop ? arange(start, *stop, step, dtype, device)
                    : arange(0, start, step, dtype, device);
      });
  def(m, "linspace(start, stop, num, dtype=None, device='cpu', endpoint=True)",
      "`num` evenly spaced numbers from `start` to `stop`, float32 by default. `stop` itself\n"
      "is included only if `endpoint` is true.",
      [](double start, double stop, int64_t num, OptionalDType dtype, Device device,
         bool endpoint) {
        const GilRelease no_gil;
        return linspace(start, stop, num, or_float32(dtype), device, endpoint);
      });
  def(m, "eye(n_rows, n_cols=None, k=0, dtype=None, device='cpu')",
      "A matrix `[n_rows, n_cols]`, square by default, with ones on diagonal `k` and zeros\n"
      "elsewhere. A positive `k` is above the main diagonal.",
      [](int64_t rows, std::optional<int64_t> columns, int64_t k, OptionalDType dtype,
         Device device) {
        const GilRelease no_gil;
        return eye(rows, columns, k, or_float32(dtype), device);
      });
  def(m, "meshgrid(*arrays, indexing='xy') -> list[Tensor]",
      "Coordinate grids: each of the given vectors, repeated along the axes of the others.\n"
      "With `indexing='ij'`, vector i runs along axis i. 'xy' swaps the first two axes.",
      [](const std::vector<Tensor>& arrays, Indexing order) { return meshgrid(arrays, order); });
}

void add_random(py::module_& m) {
  py::class_<Generator> type(
      m, "Random",
      "A generator of random tensors: `Random(seed=0)`.\n\n"
      "A seed gives the same numbers on every device and for any number of threads.");
  type.attr("__module__") = "pullback";
  type.def(py::init([](py::handle seed) {
             const Call call("Random");
             // A Python integer may have any size, and its low 64 bits are the seed.
             if (PyLong_CheckExact(seed.ptr())) {
               return new Generator(Random(PyLong_AsUnsignedLongLongMask(seed.ptr())));
             }
             return new Generator(Random(read<int64_t>({seed, "seed"})));
           }),
           py::arg("seed") = 0);
  def(type, "normal(self, shape, dtype=None, device='cpu')",
      "Numbers from the standard normal distribution, float32 by default.",
      [](Generator* self, const Shape& shape, OptionalDType dtype, Device device) {
        return self->with_lock(
            [&](Random& r) { return r.normal(shape, or_float32(dtype), device); });
      });
  def(type, "uniform(self, shape, low=0.0, high=1.0, dtype=None, device='cpu')",
      "Uniform numbers with `low <= x < high`, float32 by default.",
      [](Generator* self, const Shape& shape, double low, double high, OptionalDType dtype,
         Device device) {
        return self->with_lock(
            [&](Random& r) { return r.uniform(shape, low, high, or_float32(dtype), device); });
      });
  def(type, "integers(self, shape, low, high, dtype=None, device='cpu')",
      "Uniform integers with `low <= x < high`, int64 by default.",
      [](Generator* self, const Shape& shape, int64_t low, int64_t high, OptionalDType dtype,
         Device device) {
        return self->with_lock([&](Random& r) {
          return r.integers(shape, low, high, dtype.value_or(DType::int64), device);
        });
      });
  def(type, "permutation(self, n, device='cpu')",
      "The integers from 0 to `n - 1` in random order, as int64.",
      [](Generator* self, int64_t n, Device device) {
        return self->with_lock([&](Random& r) { return r.permutation(n, device); });
      });
  def(type, "state(self)",
      "The generator's state, as two int64 elements: the seed, and how many numbers it has drawn.",
      [](Generator* self) { return self->with_lock([](Random& r) { return r.state(); }); });
  def(type, "set_state(self, state)",
      "Continues from the point at which `state()` returned this tensor.",
      [](Generator* self, const Tensor& state) {
        self->with_lock([&](Random& r) { r.set_state(state); });
      });
  type.def(py::pickle(
      [](const py::object& self) -> py::tuple { return py::make_tuple(self.attr("state")()); },
      [](const py::tuple& state) {
        Random random;
        random.set_state(read<Tensor>({state[0].ptr(), "state"}));
        return new Generator(random);
      }));
}

const Bindings bindings([](py::module_& m) {
  add_constructors(m);
  add_random(m);
});

}  // namespace
}  // namespace pullback::python
