#include "tests/catalogue/corrupt.h"

namespace pullback::test {
namespace {

using Choose = const std::function<int(int)>&;

/// `value` three times in four.
template <class T>
T seldom(Choose choose, T value, std::initializer_list<T> others) {
  const int count = static_cast<int>(others.size()), choice = choose(4 * count) - 3 * count;
  return choice < 0 ? value : others.begin()[choice];
}

int64_t corrupted_integer(Choose choose, int64_t value) {
  return seldom<int64_t>(
      choose, value,
      {0, 1, -1, 2, -2, 7, 33, INT32_MAX, INT32_MIN, huge, -huge, INT64_MAX, INT64_MIN});
}

double corrupted_number(Choose choose, double value) {
  return seldom<double>(choose, value,
                        {0, -1, 1e-40, 3e9, -1e19, 3e38, 1e300, INFINITY, -INFINITY, NAN});
}

Shape corrupted_shape(Choose choose, const Shape& shape) {
  if (shape.rank() == 0) return seldom<Shape>(choose, shape, {{0}, {2}});
  const int axis = choose(shape.rank());
  return seldom<Shape>(choose, shape,
                       {shape.with(axis, 0),
                        shape.with(axis, 1),
                        shape.with(axis, shape[axis] + 1),
                        without(shape, axis),
                        inserted(shape, axis, 1),
                        {},
                        shape.with(axis - 1, INT32_MAX).with(axis, 0)});
}

Tensor corrupted_tensor(Choose choose, const Table& table) {
  Table x(corrupted_shape(choose, table.shape));
  std::copy_n(table.data.begin(), std::min(table.data.size(), x.data.size()), x.data.begin());
  if (!x.data.empty()) {
    double& element = x.data[choose(static_cast<int>(x.data.size()))];
    element = corrupted_number(choose, element);
  }
  const DType dtype = seldom(choose, table.dtype == real ? DType::float32 : table.dtype,
                             {DType::boolean, DType::int32, DType::int64, DType::float16,
                              DType::bfloat16, DType::float64});
  const Tensor out(tensor(x.data, x.shape).array().astype(dtype).to(test_device()));
  return is_float(dtype) ? watch(out) : out;
}

std::string run(const Op& op, const Sample& sample, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> outputs, tracked;
  try {
    outputs = sample.call(inputs);
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.starts_with(op.name + ": ") ? "" : "an error does not name the op: " + message;
  }
  std::copy_if(inputs.begin(), inputs.end(), std::back_inserter(tracked),
               std::mem_fn(&Tensor::requires_grad));
  try {
    for (const Tensor& y : outputs) {
      if (y.requires_grad()) gradients(y, tracked, y);
    }
  } catch (const MemoryError&) {
    // A result that fits may have gradients that do not.
  } catch (const Error& error) {
    return text("a result has no gradient: ", error.what());
  }
  return "";
}

}  // namespace

std::string run_corrupted(const Op& op, std::uint64_t variant, Choose choose) {
  Draw d(Size::small, variant);
  d.corrupt_integer = [&](int64_t value) { return corrupted_integer(choose, value); };
  d.corrupt_number = [&](double value) { return corrupted_number(choose, value); };
  const Sample sample = op.sample(d);

  const int64_t before = live_bytes();
  std::string call = op.name + d.description(), fault;
  {
    std::vector<Tensor> inputs;
    for (const Table& x : sample.inputs) {
      inputs.push_back(corrupted_tensor(choose, x));
      call += text(" ", inputs.back());
    }
    if (std::getenv("PULLBACK_TEST_TRACE") != nullptr) std::fprintf(stderr, "%s\n", call.c_str());
    fault = run(op, sample, inputs);
  }
  if (live_bytes() != before) fault += " Some tensors were not freed.";
  return fault.empty() ? "" : text(call, ": ", fault);
}

}  // namespace pullback::test
