// Writes both passes as lines of formulas, each with its numbers or its shape.
#include "autograd/view/outline.h"
#include "autograd/view/plain_text.h"

namespace pullback {
namespace {

/// These keep the text readable. The comments of longer lines than `max_aligned` do not line up.
constexpr int64_t max_steps = 100, max_aligned = 48;
constexpr int digits = 4;

/// The cotangent from which the backward pass starts.
std::string seed_text(const Tensor& seed) {
  const Values values = to_host(seed);
  if (seed.rank() == 0) return number_text(values[0], digits);
  const bool is_ones = std::count(values.begin(), values.end(), 1) == seed.size();
  return is_ones ? text("ones(", index_text(seed.shape()), ")") : "cotangent";
}

class Explanation {
 public:
  explicit Explanation(const Tape& tape)
      : tape_(tape), excerpt_(tape, max_steps), outline_(tape, excerpt_) {
    rows_.push_back({"Forward:"});
    for (const Entry entry : outline_.entries()) add_forward(entry);
    if (&outline_.trace() != tape.trace.get()) return;  // No run was traced.
    rows_.push_back({"Backward:"});
    for (size_t i = outline_.entries().size(); i-- > 0;) add_backward(outline_.entries()[i]);
  }

  std::string str() const {
    int64_t width = 0;
    for (const Row& row : rows_) {
      if (display_width(row.code) <= max_aligned) width = std::max(width, display_width(row.code));
    }
    std::string out;
    for (const Row& row : rows_) {
      const std::string padding(std::max<int64_t>(width - display_width(row.code), 0), ' ');
      out += text(out.empty() ? "" : "\n", printable(row.code),
                  row.comment.empty() ? "" : text(padding, "  # ", printable(row.comment)));
    }
    return out;
  }

 private:
  struct Row {
    std::string code, comment;
  };

  const Tensor& value(TermId id) const { return outline_.trace().terms[id].value; }

  /// "0.5 * 3 = 1.5" where all the values are single numbers, and otherwise the result alone.
  std::string working(const Formula& formula, const Tensor& result) const {
    if (result.rank() > 0) return text("shape ", index_text(result.shape()));
    std::string answer = number_text(to_host(result)[0], digits);
    std::string filled;
    for (const auto& [words, term] : formula.pieces) {
      if (term == no_term) {
        filled += words;
        continue;
      }
      if (value(term).rank() > 0) return answer;
      const std::string number = number_text(to_host(value(term))[0], digits);
      const bool is_sole_argument = formula.pieces.size() == 3 && filled.ends_with('(');
      filled += number[0] == '-' && !is_sole_argument ? text("(", number, ")") : number;
    }
    return formula.pieces.size() == 1 || filled == answer ? answer : text(filled, " = ", answer);
  }

  void add(const Line& line, const char* sign = " = ") {
    rows_.push_back({text("  ", line.name.str(), sign, line.formula.str()),
                     value(line.value) ? working(line.formula, value(line.value)) : ""});
  }

  bool add_gap(Entry entry) {
    if (!excerpt_.is_gap(entry.first)) return false;
    rows_.push_back({text("  ... ", excerpt_.gap_title(), ": ", excerpt_.gap_ops())});
    return true;
  }

  void add_forward(Entry entry) {
    if (add_gap(entry) || tape_.steps[entry.last].inputs.empty()) return;
    for (const Line& line : outline_.as_called(entry)) add(line);
  }

  void add_backward(Entry entry) {
    const TermId cotangent = outline_.trace().steps[entry.last].cotangent;
    if (add_gap(entry) || cotangent == no_term) return;
    const std::string name = "grad " + outline_.label(entry.last);
    const std::span<const TermId> parts = outline_.contributions(entry.last);
    if (parts.empty()) {
      rows_.push_back({text("  ", name, " = ", seed_text(value(cotangent))), "the start"});
    } else if (parts.size() > 1 && value(cotangent).rank() == 0) {
      std::vector<Formula> numbers;
      for (const TermId part : parts) numbers.push_back(Formula::name("", part));
      const bool are_all_shown = shown_contributions_[entry.last] == parts.size();
      rows_.push_back(
          {text("  # so ", name, " is ", working(Formula::sum(numbers), value(cotangent)),
                are_all_shown ? "" : ", with parts from steps that are not shown")});
    }
    for (const Line& line : outline_.backward(entry)) {
      const bool is_summed = line.target >= 0 && outline_.contributions(line.target).size() > 1;
      add(line, is_summed ? " += " : " = ");
      ++shown_contributions_[line.target];
    }
  }

  const Tape& tape_;
  Excerpt excerpt_;
  Outline outline_;
  std::vector<Row> rows_;
  std::map<int64_t, size_t> shown_contributions_;  // by the step that they go to
};

}  // namespace

std::string Tape::explain() const { return steps.empty() ? table() : Explanation(*this).str(); }

}  // namespace pullback
