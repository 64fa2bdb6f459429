// The tape viewer and DetectNan from C++. tests/python tries the page in a browser.
#include <filesystem>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

Tensor fan_out(const Tensor& x) {
  const Tensor u = named(x * x, "u");
  return u * u + u;
}

TEST(Viewer, KeepsValuesAndCotangentsOfARun) {
  const Tape steps = tape(fan_out, {named(scalar(3), "x")});
  ASSERT_EQ(steps.size(), 4);
  EXPECT_EQ(steps.steps[1].name, "u");
  EXPECT_EQ(steps.steps[1].value.item(), 9);
  EXPECT_EQ(steps.steps[1].cotangent.item(), 19);
  EXPECT_EQ(steps.steps[0].cotangent.item(), 114);
  EXPECT_NE(steps.table().find("multiply(x, x)"), std::string::npos);
}

TEST(Viewer, ChangesNoGradient) {
  const Parameter w(scalar(3));
  const Tensor y = fan_out(w);
  EXPECT_EQ(tape(y).size(), 4);
  EXPECT_EQ(tape([&](const Tensor& x) { return x * w; }, {w}).steps[0].cotangent.item(), 3);
  EXPECT_FALSE(w.grad());
  y.backward();
  EXPECT_EQ(w.grad().item(), 114);
}

TEST(Viewer, ExplainsEachGradientInTheNamesOfAModule) {
  Random random(0);
  const nn::Linear layer(2, 3, random);
  const auto loss = [&](const Tensor& x) { return sum(named(tanh(layer(x)), "h")); };
  Tape run = tape(loss, {named(ones({4, 2}), "x")});
  const std::string formulas = run.add_names(layer.named_parameters()).explain();
  for (const char* line : {"t4 = linear(x, weight, bias)", "grad t4 = grad h * (1 - h ** 2)",
                           "grad weight = (grad t4).T @ x", "grad bias = sum(grad t4, axis=0)"}) {
    EXPECT_NE(formulas.find(line), std::string::npos) << line << " is not in\n" << formulas;
  }
}

TEST(Viewer, ShowsATapeThatWasEdited) {
  Tape run = tape(fan_out, {scalar(3)});
  run.steps[0].name = "renamed";
  EXPECT_NE(run.explain().find("grad renamed += grad u * renamed"), std::string::npos);
  run.steps.pop_back();
  EXPECT_NE(run.explain().find("u = renamed * renamed"), std::string::npos);
  EXPECT_NE(run.to_html().find("renamed"), std::string::npos);
}

TEST(Viewer, SavesAPageInWhichNamesAreText) {
  const Tape steps = tape(fan_out, {named(scalar(3), "</script><b>")});
  EXPECT_EQ(steps.to_html().find("<b>"), std::string::npos);
  const std::filesystem::path path = ::testing::TempDir() + text("tape", getpid(), ".html");
  steps.save_html(path);
  EXPECT_EQ(std::filesystem::file_size(path), steps.to_html().size());
  EXPECT_ERROR(RuntimeError, "cannot write", steps.save_html(path / "below_a_file.html"));
  std::filesystem::remove(path);
}

TEST(DetectNan, NamesTheOpForwardAndBackward) {
  const Parameter x(make({0, 4}, {2}));
  const DetectNan detector([] { return "here"; });
  EXPECT_ERROR(FloatingPointError, "log: it made -inf at index (0,)", log(x));
  EXPECT_ERROR(FloatingPointError, "sqrt: its pullback made inf", sum(sqrt(x)).backward());
  EXPECT_ERROR(FloatingPointError, "Recorded at here", sum(sqrt(x)).backward());
  EXPECT_EQ(step_being_pulled(), nullptr);
}

}  // namespace
}  // namespace pullback::test
