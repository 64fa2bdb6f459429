// Writes the tape as a text table, and as a Graphviz graph.
#include <map>
#include <set>

#include "autograd/view/excerpt.h"

namespace pullback {
namespace {

/// These keep the output readable. `max_listed` limits a step's inputs and the ops of the gap.
constexpr int64_t max_table_steps = 100, max_dot_steps = 400;
constexpr size_t max_listed = 6, max_elements = 4;

/// Replaces control characters, which could break a row or act as terminal commands, with spaces.
std::string printable(std::string_view raw) {
  std::string out;
  for (const char c : raw) out += static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? ' ' : c;
  return out;
}

/// The number of UTF-8 characters, which is that of the bytes that do not start with the bits 10.
int64_t display_width(std::string_view raw) {
  return std::count_if(raw.begin(), raw.end(), [](char c) { return (c & 0xC0) != 0x80; });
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
    std::string argument = input < 0 ? name_of(value) : tape.steps[input].name;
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

Excerpt::Excerpt(const Tape& tape, int64_t max_steps) : tape_(tape) {
  const int64_t count = std::ssize(tape.steps);
  if (count > max_steps) {
    const int64_t kept_at_each_end = max_steps / 5;
    gap_start_ = kept_at_each_end;
    gap_end_ = count - kept_at_each_end;
  }
  for (int64_t i = 0; i < count; i = is_gap(i) ? gap_end_ : i + 1) positions_.push_back(i);
}

std::vector<int64_t> Excerpt::sources(int64_t position) const {
  std::set<int64_t> found;
  for (int64_t i = position; i < (is_gap(position) ? gap_end_ : position + 1); ++i) {
    for (const int64_t input : tape_.steps[i].inputs) {
      if (input >= 0 && shown_position(input) != position) found.insert(shown_position(input));
    }
  }
  return {found.begin(), found.end()};
}

std::string Excerpt::gap_ops() const {
  std::map<std::string_view, int64_t> counts;
  for (int64_t i = gap_start_; i < gap_end_; ++i) ++counts[tape_.steps[i].op];
  std::vector<std::pair<int64_t, std::string_view>> ranked;
  ranked.reserve(counts.size());
  for (const auto& [op, count] : counts) ranked.emplace_back(-count, op);
  std::sort(ranked.begin(), ranked.end());
  std::string list;
  for (size_t k = 0; k < std::min(ranked.size(), max_listed); ++k) {
    list += text(k == 0 ? "" : ", ", -ranked[k].first, " ", ranked[k].second);
  }
  return ranked.size() > max_listed ? list + ", ..." : list;
}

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
    rows.push_back({to_text(i), printable(step.name), printable(formula(*this, step)),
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
      lines = {step.name.empty() ? step.op : text(step.name, " = ", step.op),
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
