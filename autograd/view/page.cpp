// Writes the tape as a web page, by putting it as JSON into the template page.html.inc.
#include <cerrno>
#include <cstring>
#include <fstream>

#include "autograd/view/excerpt.h"

namespace pullback {
namespace {

constexpr std::string_view page_template =
#include "autograd/view/page.html.inc"
    ;
/// These keep the page small. A heat map is `max_cells` square, or one row four times as long.
constexpr int64_t max_steps = 250, max_cells = 24;
constexpr size_t max_inputs = 64;

/// A JSON string. It also escapes <, > and &, so that no name can close the script element.
std::string json(std::string_view raw) {
  std::string out = "\"";
  for (const char c : raw) {
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", c);
    const bool is_special =
        static_cast<unsigned char>(c) < ' ' || std::strchr("\"\\<>&", c) != nullptr;
    out += is_special ? escape : std::string(1, c);
  }
  return out + "\"";
}

std::string json(double number) {
  return std::isfinite(number) ? number_text(number, 5) : json(number_text(number));
}

/// A tensor as a small heat map. Its last axis that is longer than 1 runs across, and the others
/// down. A cell of several elements shows the most extreme, so that one spike or NaN stays visible.
std::string heat_map_json(const Tensor& x) {
  if (!x) return "null";
  const Values values = to_host(x);
  int axis = x.rank() - 1;
  while (axis > 0 && x.shape()[axis] == 1) --axis;
  const int64_t columns = axis < 0 || x.size() == 0 ? 1 : x.shape()[axis];
  const int64_t rows = x.size() / columns;
  const int64_t cell_columns = std::min(columns, rows == 1 ? 4 * max_cells : max_cells);
  const int64_t cell_rows = std::min(rows, max_cells);
  Values cells(cell_columns * cell_rows);
  double low = infinity, high = -infinity;
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t cell_row = i / columns * cell_rows / rows;
    double& cell = cells[cell_row * cell_columns + i % columns * cell_columns / columns];
    if (std::isnan(values[i]) || std::abs(values[i]) > std::abs(cell)) cell = values[i];
    low = std::min(low, values[i]);
    high = std::max(high, values[i]);
  }
  std::string list;
  for (const double cell : cells) list += text(list.empty() ? "" : ",", json(cell));
  return text(R"({"size":)", x.size(), R"(,"columns":)", cell_columns, R"(,"low":)", json(low),
              R"(,"high":)", json(high), R"(,"cells":[)", list, "]}");
}

std::string inputs_json(const Tape::Step& step, const Excerpt& excerpt) {
  std::string list;
  for (size_t k = 0; k < std::min(step.inputs.size(), max_inputs); ++k) {
    const int64_t input = step.inputs[k];
    const bool has_values = !step.arguments.empty();
    const bool is_drawn = input >= 0 && !excerpt.is_gap(input);
    list += text(k == 0 ? "" : ",", R"({"from":)", input < 0 ? -1 : excerpt.shown_position(input),
                 R"(,"name":)", json(has_values ? name_of(step.arguments[k]) : ""), R"(,"value":)",
                 heat_map_json(has_values && !is_drawn ? step.arguments[k] : none),
                 R"(,"gradient":)", heat_map_json(has_values ? step.gradients[k] : none), "}");
  }
  return list;
}

std::string step_json(const Tape& tape, const Excerpt& excerpt, int64_t i) {
  const Tape::Step& step = tape.steps[i];
  const bool is_gap = excerpt.is_gap(i);
  std::string sources;
  for (const int64_t source : excerpt.sources(i)) {
    sources += text(sources.empty() ? "" : ",", source);
  }
  const std::string start = text(R"({"id":)", i, R"(,"sources":[)", sources, "]");
  if (is_gap) {
    return text(start, R"(,"gap":true,"op":)", json(excerpt.gap_title()), R"(,"type":)",
                json(excerpt.gap_ops()), R"(,"inputs":[]})");
  }
  return text(start, R"(,"op":)", json(step.op), R"(,"name":)", json(step.name), R"(,"type":)",
              json(describe(step.shape, step.dtype, step.device)), R"(,"value":)",
              heat_map_json(step.value), R"(,"cotangent":)", heat_map_json(step.cotangent),
              R"(,"inputs":[)", inputs_json(step, excerpt), "]}");
}

}  // namespace

std::string Tape::to_html() const {
  const Excerpt excerpt(*this, max_steps);
  std::string entries;
  for (const int64_t i : excerpt.positions()) {
    entries += text(entries.empty() ? "" : ",\n", step_json(*this, excerpt, i));
  }
  constexpr std::string_view placeholder = "@TAPE@";
  return std::string(page_template)
      .replace(page_template.find(placeholder), placeholder.size(),
               text(R"({"count":)", size(), R"(,"steps":[)", entries, "]}"));
}

void Tape::save_html(const std::filesystem::path& path) const {
  const std::string html = to_html();
  std::ofstream file(path, std::ios::binary);
  file << html;
  file.close();
  if (!file) {
    throw RuntimeError("save_html: cannot write ", path.string(), ": ", std::strerror(errno), ".");
  }
}

}  // namespace pullback
