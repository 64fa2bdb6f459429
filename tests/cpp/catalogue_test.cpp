// Every suite here is a loop over the catalogue. PULLBACK_TEST_ROUNDS=N draws N times the samples.
#include "tests/catalogue/catalogue.h"

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

constexpr DType float32 = DType::float32, float64 = DType::float64;
using Results = std::vector<Tensor>;

Tensor from_table(const Table& x, DType dtype) { return make(x.data, x.shape, dtype); }

double largest_magnitude(const Numbers& values) {
  double largest = 1;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

/// Rounding errors scale with the terms of a sum, so they are judged by the largest element.
AssertionResult close(const Tensor& actual, const Numbers& expected) {
  const double tolerance = actual.dtype() == float64 ? 1e-12 : actual.dtype() == float32 ? 5e-5 : 0;
  return near(actual, expected, tolerance * largest_magnitude(expected));
}

bool is_differentiable(const Table& input) { return input.dtype == real && input.has_gradient; }

/// One run of a sample, forward and backward. The cotangents are exact in every float type.
struct Pass {
  Pass(const Sample& sample, std::vector<Tensor> inputs) {
    Results xs;
    for (Tensor& x : inputs) {
      if (is_float(x.dtype())) xs.push_back(x = watch(x));
    }
    outputs = sample.call(inputs);
    Draw d(Size::small, 0);
    Results ys, seeds;
    for (const Tensor& y : outputs) {
      cotangents.push_back(d.integers(y.shape(), -64, 64, real));
      for (double& g : cotangents.back().data) g = (g + 0.5) / d.any({32, 64, 256});
      if (!y.requires_grad()) continue;
      ys.push_back(y);
      seeds.push_back(to(from_table(cotangents.back(), y.dtype()), y.device()));
    }
    const Gradients found = gradients(ys, xs, seeds);
    auto next = found.begin();
    for (const Tensor& x : inputs) by_input.push_back(is_float(x.dtype()) ? *next++ : none);
  }
  Pass(const Sample& sample, DType dtype, Device device = test_device())
      : Pass(sample, sample.tensors(dtype, device)) {}

  /// The outputs, then the gradients.
  Results all() const {
    Results both = outputs;
    std::copy_if(by_input.begin(), by_input.end(), std::back_inserter(both),
                 [](const Tensor& gradient) { return static_cast<bool>(gradient); });
    return both;
  }

  Results outputs, by_input;
  std::vector<Table> cotangents;
};

void expect_outputs(const Results& outputs, Tables expected, DType dtype) {
  ASSERT_EQ(outputs.size(), expected.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    ASSERT_EQ(outputs[i].shape(), expected[i].shape);
    EXPECT_EQ(outputs[i].dtype(), expected[i].dtype == real ? dtype : expected[i].dtype);
    EXPECT_EQ(outputs[i].device(), test_device());
    EXPECT_TRUE(close(outputs[i], expected[i].data)) << "output " << i;
  }
}

void expect_close(const Results& actual, const Results& expected) {
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(actual[i], numbers(expected[i])))
        << "result " << i << " of outputs, gradients";
  }
}

/// The reference's central difference along a random direction.
struct Slope {
  explicit Slope(const Sample& sample) {
    constexpr double step = 1e-7;
    Draw d(Size::small, 1);
    std::vector<Table> ahead = sample.inputs, behind = ahead;
    for (size_t i = 0; i < ahead.size(); ++i) {
      directions.push_back(is_differentiable(ahead[i]) ? d.values(ahead[i].shape, -1, 1)
                                                       : Table(ahead[i].shape));
      for (size_t j = 0; j < ahead[i].data.size(); ++j) {
        ahead[i].data[j] += step * directions[i].data[j];
        behind[i].data[j] -= step * directions[i].data[j];
      }
    }
    tangents = sample.reference(ahead);
    const std::vector<Table> before = sample.reference(behind);
    for (size_t i = 0; i < tangents.size(); ++i) {
      for (size_t j = 0; j < before[i].data.size(); ++j) {
        tangents[i].data[j] = (tangents[i].data[j] - before[i].data[j]) / (2 * step);
      }
    }
  }

  std::vector<Table> directions, tangents;
};

/// g . (J v) by the reference equals (J' g) . v by the op.
void expect_adjoint_identity(const Sample& sample, const Slope& slope) {
  const Pass pass(sample, float64);
  double difference = 0, squares = 1;
  const auto add = [&](const Numbers& a, const Numbers& b, double sign) {
    for (size_t i = 0; i < a.size(); ++i) {
      difference += sign * a[i] * b[i];
      squares += a[i] * b[i] * a[i] * b[i];
    }
  };
  for (size_t i = 0; i < pass.outputs.size(); ++i) {
    if (slope.tangents[i].dtype == real) add(slope.tangents[i].data, pass.cotangents[i].data, 1);
  }
  for (size_t i = 0; i < pass.by_input.size(); ++i) {
    if (!pass.by_input[i]) continue;
    ASSERT_EQ(pass.by_input[i].shape(), sample.inputs[i].shape);
    add(numbers(pass.by_input[i]), slope.directions[i].data, -1);
    if (!sample.inputs[i].has_gradient) {
      EXPECT_TRUE(near(pass.by_input[i], slope.directions[i].data)) << "input " << i;
    }
  }
  EXPECT_LE(std::abs(difference), 1e-6 * std::sqrt(squares));
}

/// Output `which` as a function of the inputs that have a gradient.
struct Differentiable {
  Differentiable(const Sample& sample, size_t which) {
    const Results all = sample.tensors(float64);
    for (size_t i = 0; i < all.size(); ++i) {
      if (!is_differentiable(sample.inputs[i])) continue;
      positions.push_back(i);
      xs.push_back(all[i]);
    }
    f = [=, call = sample.call, positions = positions](Tensors given) {
      Results inputs = all;
      for (size_t i = 0; i < given.size(); ++i) inputs[positions[i]] = given[i];
      return call(inputs)[which];
    };
  }

  std::vector<size_t> positions;
  Results xs;
  std::function<Tensor(Tensors)> f;
};

void expect_jvp(const Sample& sample, const Slope& slope) {
  for (size_t which = 0; which < slope.tangents.size(); ++which) {
    const Table& expected = slope.tangents[which];
    const Differentiable output(sample, which);
    if (expected.dtype != real || output.xs.empty()) continue;
    Results directions;
    for (const size_t i : output.positions) {
      directions.push_back(from_table(slope.directions[i], float64));
    }
    EXPECT_TRUE(near(jvp(output.f, output.xs, directions).tangent, expected.data,
                     1e-6 * largest_magnitude(expected.data)));
  }
}

class Catalogue : public ::testing::TestWithParam<size_t> {
 protected:
  static const Op& op() { return catalogue()[GetParam()]; }

  /// How many samples show every combination that the op lists.
  static int64_t variants() {
    Draw d(Size::small, 0);
    op().sample(d);
    const char* rounds = std::getenv("PULLBACK_TEST_ROUNDS");
    return std::max<int64_t>(d.combinations(), 4) * (rounds != nullptr ? std::stoi(rounds) : 1);
  }

  /// The sample's values are exact in float32.
  static void check(Draw& d, int64_t variant, const std::function<void(const Sample&)>& body,
                    const Op& checked = op()) {
    Sample sample = checked.sample(d);
    std::string inputs;
    for (Table& x : sample.inputs) {
      inputs += text(" ", x.dtype == real ? "float" : to_text(x.dtype), x.shape);
      for (double& value : x.data) value = static_cast<float>(value);
    }
    SCOPED_TRACE(text(checked.name, " sample ", variant, ":", d.description(), inputs));
    EXPECT_NO_THROW(body(sample));
  }

  static void for_each_sample(Size size, const std::function<void(const Sample&)>& body) {
    for (int64_t variant = 0, count = variants(); variant < count && !HasFailure(); ++variant) {
      Draw d(size, variant);
      check(d, variant, body);
    }
  }

  static void check_values(const Sample& sample) {
    const std::vector<Table> expected = sample.reference(sample.inputs);
    const Pass wide(sample, float64), narrow(sample, float32);
    expect_outputs(wide.outputs, expected, float64);
    expect_outputs(narrow.outputs, expected, float32);
    expect_close(narrow.all(), wide.all());
  }

  static void check_slopes(const Sample& sample) {
    const Slope slope(sample);
    expect_adjoint_identity(sample, slope);
    expect_jvp(sample, slope);
  }
};

TEST_P(Catalogue, Values) { for_each_sample(Size::small, check_values); }
TEST_P(Catalogue, LargeValues) { for_each_sample(Size::large, check_values); }
TEST_P(Catalogue, AdjointAndJvp) { for_each_sample(Size::small, check_slopes); }
TEST_P(Catalogue, LargeAdjointAndJvp) { for_each_sample(Size::large, check_slopes); }

TEST_P(Catalogue, DerivativesToThirdOrder) {
  for_each_sample(Size::small, [](const Sample& sample) {
    const std::vector<Table> expected = sample.reference(sample.inputs);
    for (size_t which = 0; which < expected.size(); ++which) {
      const Differentiable output(sample, which);
      if (expected[which].dtype != real || output.xs.empty()) continue;
      const Report report = gradcheck(output.f, output.xs, {.order = 3, .raise_exception = false});
      EXPECT_TRUE(report.ok) << report.message;
      EXPECT_EQ(report.unchecked, 0) << report.message;
    }
  });
}

TEST_P(Catalogue, HalvesRoundOnce) {
  for_each_sample(Size::small, [](const Sample& sample) {
    const std::vector<Table> expected = sample.reference(sample.inputs);
    for (const DType half : {DType::float16, DType::bfloat16}) {
      const Results inputs = sample.tensors(half);
      Results widened;
      for (const Tensor& x : inputs) widened.push_back(x.dtype() == half ? astype(x, float32) : x);
      const Results narrow = Pass(sample, inputs).all(), wide = Pass(sample, widened).all();
      for (size_t i = 0; i < narrow.size(); ++i) {
        const DType dtype = i < expected.size() ? expected[i].dtype : real;
        EXPECT_TRUE(same_bits(narrow[i], astype(wide[i], dtype == real ? half : dtype)))
            << "result " << i << " of outputs, gradients";
      }
    }
  });
}

TEST_P(Catalogue, LargeSameBitsOnEveryRunAndThreadCount) {
  for_each_sample(Size::large, [](const Sample& sample) {
    const Results inputs = sample.tensors(float32);
    const auto with_threads = [&](int count) {
      const Threads threads(count);
      return Pass(sample, inputs).all();
    };
    const Results alone = with_threads(1), together = with_threads(3);
    for (size_t i = 0; i < alone.size(); ++i) {
      EXPECT_TRUE(same_bits(together[i], alone[i])) << "result " << i << " of outputs, gradients";
    }
  });
}

TEST_P(Catalogue, SecondOrderGraphsLeakNothing) {
  for_each_sample(Size::small, [](const Sample& sample) {
    const int64_t before = live_bytes();
    {
      Results inputs = sample.tensors(float32), xs;
      for (Tensor& x : inputs) {
        if (is_float(x.dtype())) xs.push_back(x = watch(x));
      }
      for (const Tensor& y : sample.call(inputs)) {
        if (!y.requires_grad()) continue;
        for (const Tensor& g : gradients(y, xs, y, true)) gradients(g, xs, g, true);
      }
    }
    EXPECT_EQ(live_bytes(), before);
  });
}

TEST_P(Catalogue, ZeroLengthAxes) {
  const auto body = [](const Sample& sample) {
    try {
      sample.reference(sample.inputs);
    } catch (const NoValue&) {
      EXPECT_ERROR(ValueError, op().name + ": ", sample.call(sample.tensors(float32)));
      return;
    }
    check_values(sample);
    check_slopes(sample);
  };
  for (int64_t variant = 0, count = variants(); variant < count && !HasFailure(); ++variant) {
    for (int length = 0, lengths = 1; length < lengths; ++length) {
      Draw d(Size::small, variant);
      d.zero_length = length;
      check(d, variant, body);
      lengths = d.lengths();
    }
  }
}

TEST_P(Catalogue, BadCalls) {
  ASSERT_FALSE(op().bad_calls.empty());
  const int64_t before = live_bytes();
  for (const BadCall& bad : op().bad_calls) {
    try {
      bad.call();
      ADD_FAILURE() << "no error with '" << bad.words << "'";
    } catch (const Error& error) {
      const std::string message = error.what();
      EXPECT_TRUE(bad.is_expected(error)) << "the wrong type for: " << message;
      EXPECT_TRUE(message.starts_with(op().name + ": ")) << message;
      EXPECT_NE(message.find(bad.words), std::string::npos) << bad.words << " in: " << message;
    }
  }
  EXPECT_EQ(live_bytes(), before);
}

INSTANTIATE_TEST_SUITE_P(, Catalogue, ::testing::Range<size_t>(0, catalogue().size()),
                         [](const auto& test) { return catalogue()[test.param].name; });

/// A size at which a kernel takes another path than it does for the large samples.
struct LargeSize {
  const char *op, *path;
  std::vector<int64_t> variants;  ///< which choose the sampler's rank, layout and options
  std::deque<Shape> shapes;       ///< in the order in which the sampler draws them
};

const LargeSize large_sizes[] = {
    {"affine_grid", "gradient_in_parts", {0}, {{1, 300, 500}}},
    {"avg_pool2d", "wide_rows", {0, 1}, {{1, 2, 40, 3000}}},
    {"conv2d", "many_bands", {1}, {{3}, {1, 2, 60, 700}}},
    {"conv2d", "large_weights", {1}, {{200}, {3, 200, 2, 2}}},
    {"conv2d", "one_window", {1, 4}, {{300}, {3, 5, 1, 1}}},
    {"conv2d", "winograd_by_bands", {1, 7}, {{21}, {2, 19, 30, 41}}},
    {"conv2d", "winograd_by_panels", {1}, {{70}, {2, 40, 9, 10}}},
    {"conv3d", "winograd", {1}, {{17}, {1, 11, 4, 14, 18}}},
    {"correlation_cost", "wide_rows", {0, 1}, {{1, 3, 3, 600}}},
    {"correlation_cost", "many_channels", {0, 1}, {{1, 600, 4, 40}}},
    {"correlation_lookup", "many_channels", {0, 2, 3}, {{1, 139, 17, 19}}},
    {"deform_conv2d", "many_bands", {0, 3}, {{2}, {2, 12, 60, 70}}},
    {"deformable_attention", "many_chunks", {1}, {{1, 700, 1, 3, 19}, {9, 12}, {1, 5}}},
    {"flex_convolution", "position_gradient_in_blocks", {0}, {{3}, {20, 2}, {1, 5, 6000}}},
    {"flex_pooling", "past_the_first_cache", {0}, {{3}, {1, 8, 40'000}}},
    {"flex_pooling", "past_the_last_cache", {0}, {{2}, {1, 9, (1 << 18) + 5}}},
    {"interpolate", "many_bands", {0, 2}, {{1, 2, 150, 300}, {311, 133}}},
    {"local_response_norm", "long_narrow_axis", {1}, {{1, (1 << 19) + 1, 2}}},
    {"lrn", "long_rows", {0}, {{2, 100'001}}},
    {"matmul", "long_sums", {0, 1, 2, 3, 7}, {{2, 1, 3, 9000}, {5}}},
    {"matmul", "many_tiles", {0}, {{1, 1, 500, 5}, {900}}},
    {"max", "long_axes", {0, 1}, {{70'001, 5}}},
    {"max_pool2d", "wide_rows", {0, 1}, {{1, 2, 40, 3000}}},
    {"resampler", "ring_of_rows", {2, 6, 10, 14}, {{1, 17}, {120, 130}, {120, 130}}},
    {"sum", "in_parts", {0, 6, 7}, {{70'001, 5}}},
    {"take", "sparse_gradient", {0, 1}, {{3000, 100}, {2, 200}}},
};

class LargeSizes : public Catalogue {};

TEST_P(LargeSizes, ValuesAndGradients) {
  const LargeSize& size = large_sizes[GetParam()];
  const auto body = [](const Sample& sample) {
    check_values(sample);
    expect_adjoint_identity(sample, Slope(sample));
  };
  for (const int64_t variant : size.variants) {
    Draw d(Size::large, variant);
    d.given_shapes = size.shapes;
    check(d, variant, body, *std::ranges::find(catalogue(), size.op, &Op::name));
    EXPECT_TRUE(d.given_shapes.empty());
  }
}

INSTANTIATE_TEST_SUITE_P(, LargeSizes, ::testing::Range<size_t>(0, std::size(large_sizes)),
                         [](const auto& test) {
                           const LargeSize& size = large_sizes[test.param];
                           return text(size.op, "_", size.path);
                         });

// A gradient that no observed op had made would be written as "array".
TEST_P(Catalogue, TheViewerHasAFormulaForEachGradient) {
  for_each_sample(Size::small, [](const Sample& sample) {
    const auto total = [&](Tensors xs) {
      Tensor all = zeros({}, float32, test_device());
      for (const Tensor& y : sample.call({xs.begin(), xs.end()})) {
        if (y.requires_grad()) all = all + sum(y);
      }
      return all;
    };
    const Tape run = tape(total, sample.tensors(float32, test_device()));
    EXPECT_EQ(run.explain().find("= array"), std::string::npos) << run.explain();
    EXPECT_EQ(run.to_html().find(R"("isFromOutside":true)"), std::string::npos) << run.explain();
  });
}

/// These compare two devices, and so exist only when the one under test is not the CPU.
class OtherDevice : public Catalogue {};

TEST_P(OtherDevice, AgreesWithTheCpu) {
  for_each_sample(Size::small, [](const Sample& sample) {
    for (const DType dtype : {float32, float64}) {
      expect_close(Pass(sample, dtype).all(), Pass(sample, dtype, Device()).all());
    }
  });
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OtherDevice);
INSTANTIATE_TEST_SUITE_P(, OtherDevice,
                         ::testing::Range<size_t>(0,
                                                  test_device().is_cpu() ? 0 : catalogue().size()),
                         [](const auto& test) { return catalogue()[test.param].name; });

}  // namespace
}  // namespace pullback::test
