// Formulas in Python's notation, with brackets only where they are needed.
#pragma once

#include "autograd/view/trace.h"

namespace pullback {

/// How tightly an operator binds, from the loosest. An atom is a name, a call or a subscript.
enum class Precedence { none, comparison, bit_or, bit_and, sum, product, sign, power, atom };

struct Formula {
  /// Plain text, or the name of a term, in whose place a view may show the term's value.
  struct Piece {
    std::string text;
    TermId term = no_term;
  };

  static Formula name(std::string label, TermId term, Precedence precedence = Precedence::atom);
  static Formula number(double value, int digits = 6);
  /// "function(a, b)". The function's name may be any text.
  static Formula call(const std::string& function, const std::vector<Formula>& arguments);
  /// `notation` with the operands in the places of $0, $1 and $*.
  static Formula fill(std::string_view notation, const std::vector<Formula>& operands);
  /// "a + b + c".
  static Formula sum(const std::vector<Formula>& parts);

  std::string str() const;

  std::vector<Piece> pieces;
  Precedence precedence = Precedence::atom;  // that of the operator that is applied last
};

}  // namespace pullback
