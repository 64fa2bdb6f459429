// Writes the tape as a text table, and as a Graphviz graph.
#include "autograd/view/excerpt.h"
#include "autograd/view/plain_text.h"

namespace pullback {
namespace {

/// These keep the output readable. `max_listed` limits a step's inputs.
constexpr int64_t max_table_steps = 100, max_dot_steps = 400;
constexpr size_t max_listed = 6, max_elements = 4;

const std::string& shown_name(const Tape::Step& step) {
  return step.name.empty() ? step.variable : step.name;
}

std::string preview(const Tensor& x) {
  if (!x) return "";
  const Values values = to_host(x);
  if (x.rank() == 0) return number_text(values[0]);
  std::string list;
  for (size_t i = 0; i < std::min(values.size(), max_elements); ++i) {
    list += text(i == 0 ? "" : " ", number_text(values[i], 4));
  }
  return text("[", list, values.size() > max_elements ? " ...]" : "]");
}

/// "multiply(x, #3)".
std::string formula(const Tape& tape, const Tape::Step& step) {
  std::string list;
  for (size_t k = 0; k < std::min(step.inputs.size(), max_listed); ++k) {
    const int64_t input = step.inputs[k];
    const Tensor& value = step.arguments.empty() ? none : step.arguments[k];
    std::string argument = input < 0 ? name_of(value) : shown_name(tape.steps[input]);
    if (argument.empty() && input >= 0) argument = text("#", input);
    if (argument.empty()) argument = value && value.rank() == 0 ? preview(value) : "constant";
    list += text(k == 0 ? "" : ", ", argument);
  }
  if (step.inputs.size() > max_listed) list += ", ...";
  return step.inputs.empty() ? step.op : text(step.op, "(", list, ")");
}

std::string dot_escape(std::string_view raw) {
  std::string out;
  for (const char c : printable(raw)) {
    if (c == '"' || c == '\\') out += '\\';
    out += c == '&' ? "&amp;" : std::string(1, c);
  }
  return out;
}

}  // namespace

std::string Tape::table() const {
  if (steps.empty()) return "An empty tape: nothing here depends on a tracked value.";
  const Excerpt excerpt(*this, max_table_steps);
  std::vector<std::vector<std::string>> rows{{"#", "name", "step", "result", "value", "cotangent"}};
  for (const int64_t i : excerpt.positions()) {
    const Step& step = steps[i];
    if (excerpt.is_gap(i)) {
      rows.emplace_back();
      continue;
    }
    rows.push_back({to_text(i), printable(shown_name(step)), printable(formula(*this, step)),
                    describe(step.shape, step.dtype, step.device), preview(step.value),
                    preview(step.cotangent)});
  }

  // A column that has only its heading is left out.
  std::vector<int64_t> widths(rows[0].size());
  for (size_t r = 1; r < rows.size(); ++r) {
    for (size_t c = 0; c < rows[r].size(); ++c) {
      if (rows[r][c].empty()) continue;
      widths[c] = std::max({widths[c], display_width(rows[r][c]), display_width(rows[0][c])});
    }
  }
  std::string out;
  for (const auto& row : rows) {
    std::string line =
        row.empty() ? text("... ", excerpt.gap_title(), ": ", printable(excerpt.gap_ops())) : "";
    for (size_t c = 0; c < row.size(); ++c) {
      if (widths[c] > 0) line += row[c] + std::string(widths[c] - display_width(row[c]) + 2, ' ');
    }
    out += text(out.empty() ? "" : "\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
  return steps.size() > max_table_steps ? text(out, "\n", steps.size(), " steps in all") : out;
}

std::string Tape::to_dot() const {
  const Excerpt excerpt(*this, max_dot_steps);
  std::string out = "digraph tape {\n  rankdir=LR;\n  node [shape=box, fontname=\"Helvetica\"];\n";
  for (const int64_t i : excerpt.positions()) {
    const Step& step = steps[i];
    std::vector<std::string> lines{excerpt.gap_title(), excerpt.is_gap(i) ? excerpt.gap_ops() : ""};
    if (!excerpt.is_gap(i)) {
      lines = {shown_name(step).empty() ? step.op : text(shown_name(step), " = ", step.op),
               describe(step.shape, step.dtype, step.device)};
      if (step.value) lines.push_back("value " + preview(step.value));
      if (step.cotangent) lines.push_back("cotangent " + preview(step.cotangent));
    }
    std::string label;
    for (const std::string& line : lines) label += (label.empty() ? "" : "\\n") + dot_escape(line);
    const char* style = step.inputs.empty() ? "filled" : "solid";
    if (excerpt.is_gap(i)) style = "dashed";
    out += text("  n", i, " [label=\"", label, "\", style=", style, "];\n");
    // An input that is used twice has two edges, unless there are too many to draw.
    const bool draws_repeats = !excerpt.is_gap(i) && step.inputs.size() <= max_listed;
    for (const int64_t input : draws_repeats ? step.inputs : excerpt.sources(i)) {
      if (input >= 0) out += text("  n", excerpt.shown_position(input), " -> n", i, ";\n");
    }
  }
  return out + "}\n";
}

}  // namespace pullback
