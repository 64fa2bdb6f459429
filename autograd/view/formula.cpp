#include "autograd/view/formula.h"

#include <map>

#include "autograd/host.h"

namespace pullback {
namespace {

/// A list of more operands than this, as in a long concat, ends in "...".
constexpr size_t max_listed = 8;

/// In a notation, a binary operator has a space on each side, and a sign has none after it.
Precedence binary_operator(std::string_view word) {
  using enum Precedence;
  static const std::map<std::string_view, Precedence> operators{
      {"==", comparison}, {"!=", comparison}, {"<", comparison}, {"<=", comparison},
      {">", comparison},  {">=", comparison}, {"|", bit_or},     {"&", bit_and},
      {"+", sum},         {"-", sum},         {"*", product},    {"/", product},
      {"//", product},    {"%", product},     {"@", product},    {"**", power}};
  const auto found = operators.find(word);
  return found == operators.end() ? none : found->second;
}

bool is_sign(char c) { return c == '-' || c == '~'; }

/// The operator at the end of `before`.
Precedence last_operator(std::string_view before) {
  if (!before.empty() && is_sign(before.back())) return Precedence::sign;
  if (!before.ends_with(' ')) return Precedence::none;
  before.remove_suffix(1);
  return binary_operator(before.substr(before.rfind(' ') + 1));
}

/// The operator at the start of `after`.
Precedence first_operator(std::string_view after) {
  if (after.starts_with('.') || after.starts_with('[')) return Precedence::atom;
  if (!after.starts_with(' ')) return Precedence::none;
  return binary_operator(after.substr(1, after.find(' ', 1) - 1));
}

/// The loosest operator that is outside all brackets.
Precedence precedence_of(std::string_view notation) {
  Precedence loosest = is_sign(notation[0]) ? Precedence::sign : Precedence::atom;
  int depth = 0;
  for (size_t i = 0; i < notation.size(); ++i) {
    if (notation[i] == '(' || notation[i] == '[') ++depth;
    if (notation[i] == ')' || notation[i] == ']') --depth;
    const Precedence here = first_operator(notation.substr(i));
    if (depth == 0 && here != Precedence::none) loosest = std::min(loosest, here);
  }
  return loosest;
}

/// Equal operators group to the left, so that the text keeps the order in which the ops ran.
bool needs_brackets(Precedence operand, Precedence left, Precedence right) {
  const bool never_chains = right == Precedence::power || right == Precedence::comparison;
  return operand <= left || operand < right || (operand == right && never_chains);
}

void append(Formula& formula, const Formula& operand, bool bracketed = false) {
  if (bracketed) formula.pieces.push_back({"("});
  formula.pieces.insert(formula.pieces.end(), operand.pieces.begin(), operand.pieces.end());
  if (bracketed) formula.pieces.push_back({")"});
}

/// Operands that bind no more tightly than `separator_precedence` get brackets.
void append_list(Formula& formula, const std::vector<Formula>& operands, const char* separator,
                 Precedence separator_precedence = Precedence::none) {
  for (size_t i = 0; i < std::min(operands.size(), max_listed); ++i) {
    if (i > 0) formula.pieces.push_back({separator});
    append(formula, operands[i], operands[i].precedence <= separator_precedence);
  }
  if (operands.size() > max_listed) formula.pieces.push_back({text(separator, "...")});
}

}  // namespace

Formula Formula::name(std::string label, TermId term, Precedence precedence) {
  return {{{std::move(label), term}}, precedence};
}

Formula Formula::number(double value, int digits) {
  return {{{number_text(value, digits)}}, value < 0 ? Precedence::sign : Precedence::atom};
}

Formula Formula::call(const std::string& function, const std::vector<Formula>& arguments) {
  Formula formula{{{function + "("}}};
  append_list(formula, arguments, ", ");
  formula.pieces.push_back({")"});
  return formula;
}

Formula Formula::sum(const std::vector<Formula>& parts) {
  if (parts.size() == 1) return parts[0];
  Formula formula{.precedence = Precedence::sum};
  append_list(formula, parts, " + ", Precedence::sum);
  return formula;
}

Formula Formula::fill(std::string_view notation, const std::vector<Formula>& operands) {
  Formula formula{.precedence = precedence_of(notation)};
  size_t copied = 0;
  for (size_t at = 0; (at = notation.find('$', at)) < notation.size() - 1; ++at) {
    const auto k = static_cast<size_t>(notation[at + 1] - '0');
    if (notation[at + 1] != '*' && k >= operands.size()) continue;  // It stays text.
    formula.pieces.push_back({std::string(notation.substr(copied, at - copied))});
    copied = at + 2;
    if (notation[at + 1] == '*') {
      append_list(formula, operands, ", ");
    } else {
      append(formula, operands[k],
             needs_brackets(operands[k].precedence, last_operator(notation.substr(0, at)),
                            first_operator(notation.substr(copied))));
    }
  }
  formula.pieces.push_back({std::string(notation.substr(copied))});
  return formula;
}

std::string Formula::str() const {
  std::string joined;
  for (const Piece& piece : pieces) joined += piece.text;
  return joined;
}

}  // namespace pullback
