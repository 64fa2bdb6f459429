// New tensors. Sequences are computed on the host and then copied, so that all devices agree.
#include "pullback/creation.h"

#include <cmath>

#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

/// Element i is `value(i)`, worked out on the host as a double or an int64.
template <class Value>
Tensor tabulate(int64_t count, DType dtype, Device device, const Value& value) {
  using T = decltype(value(0));
  Array host = Array::empty({count}, dtype_of<T>);
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(host.mutable_data())[i] = value(i);
  return Tensor(host.astype(dtype).to(device));
}

}  // namespace

Tensor full(const Shape& shape, Scalar value, std::optional<DType> dtype, Device device) {
  const Call call("full");
  return Tensor(Array::full(shape, value, dtype.value_or(value.dtype()), device));
}

Tensor zeros(const Shape& shape, DType dtype, Device device) {
  const Call call("zeros");
  return full(shape, 0, dtype, device);
}

Tensor ones(const Shape& shape, DType dtype, Device device) {
  const Call call("ones");
  return full(shape, 1, dtype, device);
}

Tensor zeros_like(const Tensor& x, std::optional<DType> dtype, std::optional<Device> device) {
  const Call call("zeros_like");
  return zeros(x.shape(), dtype.value_or(x.dtype()), device.value_or(x.device()));
}

Tensor ones_like(const Tensor& x, std::optional<DType> dtype, std::optional<Device> device) {
  const Call call("ones_like");
  return ones(x.shape(), dtype.value_or(x.dtype()), device.value_or(x.device()));
}

Tensor asarray(const Tensor& x, std::optional<DType> dtype, std::optional<Device> device) {
  const Call call("asarray");
  return to(astype(x, dtype.value_or(x.dtype())), device.value_or(x.device()));
}

Tensor arange(Scalar start, Scalar stop, Scalar step, std::optional<DType> dtype, Device device) {
  const Call call("arange");
  check_finite("start", start.real());
  check_finite("stop", stop.real());
  check_finite("step", step.real());
  if (step.real() == 0) throw ValueError("step must not be 0.");
  const double steps = std::max(std::ceil((stop.real() - start.real()) / step.real()), 0.0);
  if (steps > kernel::max_elements)
    throw MemoryError("", steps, " elements are too many: the limit is 2^56.");

  if (is_float(start.dtype()) || is_float(stop.dtype()) || is_float(step.dtype())) {
    return tabulate(static_cast<int64_t>(steps), dtype.value_or(DType::float32), device,
                    [&](int64_t i) { return start.real() + static_cast<double>(i) * step.real(); });
  }

  // Integers are counted exactly, in 128 bits because stop - start can overflow an int64.
  using Int128 = __int128;
  const Int128 first = start.integer(), stride = step.integer(), span = stop.integer() - first;
  const Int128 rounded_up = (span + stride - (stride > 0 ? 1 : -1)) / stride;
  const auto count = static_cast<int64_t>(std::max<Int128>(rounded_up, 0));
  const auto value = [&](int64_t i) { return static_cast<int64_t>(first + i * stride); };
  if (dtype == DType::int32 && count > 0) {
    for (const int64_t end : {value(0), value(count - 1)}) {
      check_option("an int32", end, INT32_MIN, INT32_MAX);
    }
  }
  return tabulate(count, dtype.value_or(DType::int64), device, value);
}

Tensor linspace(double start, double stop, int64_t num, DType dtype, Device device, bool endpoint) {
  const Call call("linspace");
  check_finite("start", start);
  check_finite("stop", stop);
  check_option("num", num, 0, INT64_MAX);
  const int64_t intervals = std::max<int64_t>(endpoint ? num - 1 : num, 1);
  const double step = (stop - start) / static_cast<double>(intervals);
  return tabulate(num, dtype, device, [&](int64_t i) {
    return i == intervals ? stop : start + static_cast<double>(i) * step;
  });
}

Tensor eye(int64_t rows, std::optional<int64_t> columns, int64_t k, DType dtype, Device device) {
  const Call call("eye");
  const int64_t width = columns.value_or(rows);
  Array host = Array::full({rows, width}, false, DType::boolean);
  k = std::clamp(k, -rows, width);
  for (int64_t i = std::max<int64_t>(-k, 0); i < std::min(rows, width - k); ++i) {
    static_cast<bool*>(host.mutable_data())[i * width + i + k] = true;
  }
  return Tensor(host.astype(dtype).to(device));
}

std::vector<Tensor> meshgrid(Tensors vectors, Indexing indexing) {
  const Call call("meshgrid");
  const bool swap = indexing == Indexing::xy && vectors.size() > 1;
  const auto axis_of = [&](int i) { return swap && i < 2 ? 1 - i : i; };
  Shape shape, all_ones;
  for (int i = 0; i < std::ssize(vectors); ++i) {
    check_shape("each input", vectors[axis_of(i)], {any_length}, "a vector");
    common_device({vectors[0], vectors[i]});
    shape.push_back(vectors[axis_of(i)].size());
    all_ones.push_back(1);
  }
  std::vector<Tensor> grids;
  for (int i = 0; i < shape.rank(); ++i) {
    const Tensor column = reshape(vectors[i], all_ones.with(axis_of(i), vectors[i].size()));
    grids.push_back(broadcast_to(column, shape));
  }
  return grids;
}

}  // namespace pullback
