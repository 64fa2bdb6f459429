// Writes the tape as a web page: its outline, as JSON, inside the files of the folder page/.
#include <cerrno>
#include <fstream>
#include <utility>

#include "autograd/view/json.h"
#include "autograd/view/names.h"
#include "autograd/view/outline.h"
#include "autograd/view/picture.h"

namespace pullback {
namespace {

constexpr std::string_view page_template =
#include "tape_page.inc"  // written by cmake/tape_page.cmake
    ;

/// These keep a page to a few megabytes. The pictures share `max_page_cells` equally, and one needs
/// no more than `max_picture_cells` at the size at which it is drawn.
constexpr int64_t max_steps = 250, max_page_cells = 1'000'000,
                  max_picture_cells = int64_t{3} * 128 * 128;
/// A step with more inputs than this, such as a long concat, shows only the first.
constexpr size_t max_inputs = 64;

/// A box's id is the position of its last step, or a negative number for data.
class PageWriter {
 public:
  explicit PageWriter(const Tape& tape)
      : tape_(tape), excerpt_(tape, max_steps), outline_(tape, excerpt_), trace_(outline_.trace()) {
    for (const int64_t position : excerpt_.positions()) note_positions(position);
  }

  std::string write() {
    for (const Entry entry : outline_.entries()) {
      // Writing a box adds those of the data that it is the first to use.
      const std::string box = excerpt_.is_gap(entry.first) ? gap_box(entry.first) : step_box(entry);
      boxes_.push_back(box);
    }
    std::vector<std::string> pictures;
    pictures.reserve(tensors_.size());
    for (const auto& [x, meaning] : tensors_) {
      pictures.push_back(picture_json(
          x, meaning, std::min(max_picture_cells, max_page_cells / std::ssize(tensors_))));
    }
    return json::object({{"boxes", json::array(boxes_)}, {"tensors", json::array(pictures)}});
  }

 private:
  /// A sampling op's second input is drawn as positions. So is `grid`, if that is `grid + flow`.
  void note_positions(int64_t position) {
    const Term& step = trace_.terms[trace_.steps[position].result];
    if (step.operands.size() != 2 || (step.op != "resampler" && step.op != "grid_sample")) return;
    Meaning meaning = step.op == "resampler" ? Meaning::pixel_positions : Meaning::edge_positions;
    if (step.notation.ends_with("align_corners=True)")) meaning = Meaning::centre_positions;
    positions_[step.operands[1]] = meaning;
    const Term& warp = trace_.terms[step.operands[1]];
    for (const TermId part : warp.operands) {
      if (warp.op == "add" && outline_.is_data(part)) positions_[part] = meaning;
    }
  }

  /// The position of the term's value in the page's list of tensors, each of which it holds once.
  std::string tensor(TermId id, bool is_gradient) {
    if (id == no_term || !trace_.terms[id].value) return "null";
    const Tensor& x = trace_.terms[id].value;
    Meaning meaning = is_gradient ? Meaning::gradient : Meaning::value;
    if (!is_gradient && positions_.contains(id)) meaning = positions_[id];
    const auto [found, is_new] = tensor_ids_.try_emplace({array_key(x), meaning}, tensors_.size());
    if (is_new) tensors_.emplace_back(x, meaning);
    return to_text(found->second);
  }

  /// A list of strings and, for the names of terms, objects.
  std::string pieces(const Formula& formula) {
    std::vector<std::string> list;
    std::string plain;  // the text since the last name
    for (const auto& [words, id] : formula.pieces) {
      if (id == no_term) {
        plain += words;
        continue;
      }
      if (!plain.empty()) list.push_back(json::string(std::exchange(plain, "")));
      const bool is_gradient = trace_.is_gradient(id);
      list.push_back(json::object({{"name", json::string(words)},
                                   {"tensor", tensor(id, is_gradient)},
                                   {"isGradient", is_gradient ? "true" : "false"}}));
    }
    if (!plain.empty()) list.push_back(json::string(plain));
    return json::array(list);
  }

  std::string lines(const std::vector<Line>& all) {
    std::vector<std::string> list;
    size_t contributions = 0;
    for (const Line& line : all) {
      if (line.target >= 0 && ++contributions > max_inputs) break;
      const bool is_gradient = line.target >= 0 || trace_.is_gradient(line.value);
      const bool is_from_outside =
          line.target >= 0 && trace_.terms[line.value].kind == Term::Kind::constant;
      list.push_back(json::object(
          {{"name", json::string(line.name.str())},
           {"formula", pieces(line.formula)},
           {"tensor", tensor(line.value, is_gradient)},
           {"isGradient", is_gradient ? "true" : "false"},
           {"isFromOutside", is_from_outside ? "true" : "false"},
           {"target", line.target < 0 ? "null" : to_text(excerpt_.shown_position(line.target))}}));
    }
    return json::array(list);
  }

  int64_t data_box(TermId id) {
    const std::string label = outline_.reference(id).str();
    const auto [found, is_new] = data_ids_.try_emplace(label, -1 - std::ssize(data_ids_));
    if (is_new) {
      boxes_.push_back(json::object({{"id", to_text(found->second)},
                                     {"kind", json::string("data")},
                                     {"label", json::string(label)},
                                     {"type", json::string(to_text(trace_.terms[id].value))},
                                     {"value", tensor(id, false)}}));
    }
    return found->second;
  }

  std::string sources(Entry entry) {
    std::vector<std::string> ids;
    for (const TermId id : outline_.sources(entry)) {
      if (ids.size() == max_inputs) break;
      const Term& term = trace_.terms[id];
      if (term.kind != Term::Kind::step && !outline_.is_data(id)) continue;
      const std::string box = to_text(
          term.kind == Term::Kind::step ? excerpt_.shown_position(term.index) : data_box(id));
      // An input that is used twice has two edges, but not for uses that are out of sight.
      const bool may_repeat =
          !entry.is_composite() && term.kind == Term::Kind::step && !excerpt_.is_gap(term.index);
      if (may_repeat || std::count(ids.begin(), ids.end(), box) == 0) ids.push_back(box);
    }
    return json::array(ids);
  }

  std::string step_box(Entry entry) {
    const Tape::Step& step = tape_.steps[entry.last];
    const Trace::StepTerms& terms = trace_.steps[entry.last];
    const bool is_leaf = step.inputs.empty();
    const char* leaf_kind =
        step.op == "input" || step.op == "parameter" ? step.op.c_str() : "earlier result";
    json::Members members{
        {"id", to_text(entry.last)},
        {"kind", json::string(is_leaf ? leaf_kind : "op")},
        {"label", json::string(outline_.label(entry.last))},
        {"type", json::string(describe(step.shape, step.dtype, step.device))},
        {"value", tensor(terms.result, false)},
        {"gradient", tensor(terms.cotangent, true)},
        {"contributionCount", to_text(outline_.contributions(entry.last).size())}};
    if (is_leaf) return json::object(members);

    const std::vector<Line> called = outline_.as_called(entry);
    members.insert(members.end(),
                   {{"op", json::string(entry.is_composite() ? step.call : step.op)},
                    {"heading", pieces(called.back().formula)},
                    {"sources", sources(entry)},
                    {"forward", lines(entry.is_composite() ? outline_.as_computed(entry) : called)},
                    {"backward", lines(outline_.backward(entry))}});
    if (entry.is_composite()) {
      std::vector<std::string> inner;
      for (int64_t i = entry.first; i <= entry.last; ++i) inner.push_back(step_box({i, i}));
      members.emplace_back("inner", json::array(inner));
    }
    return json::object(members);
  }

  std::string gap_box(int64_t position) const {
    std::vector<std::string> ids;
    for (const int64_t source : excerpt_.sources(position)) ids.push_back(to_text(source));
    return json::object({{"id", to_text(position)},
                         {"kind", json::string("gap")},
                         {"label", json::string(excerpt_.gap_title())},
                         {"type", json::string(excerpt_.gap_ops())},
                         {"sources", json::array(ids)}});
  }

  const Tape& tape_;
  Excerpt excerpt_;
  Outline outline_;
  const Trace& trace_;
  std::map<TermId, Meaning> positions_;
  std::vector<std::string> boxes_;
  std::map<std::string, int64_t> data_ids_;
  std::vector<std::pair<Tensor, Meaning>> tensors_;
  std::map<std::pair<Key, Meaning>, size_t> tensor_ids_;
};

}  // namespace

std::string Tape::to_html() const {
  constexpr std::string_view placeholder = "TAPE_AS_JSON";
  return std::string(page_template)
      .replace(page_template.find(placeholder), placeholder.size(), PageWriter(*this).write());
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
