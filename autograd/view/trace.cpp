#include "autograd/view/trace.h"

#include <map>

namespace pullback {

std::string operator_notation(std::string_view op, size_t operands) {
  static const std::map<std::string_view, std::string_view> binary{
      {"add", "+"},        {"subtract", "-"},   {"multiply", "*"},      {"divide", "/"},
      {"pow", "**"},       {"remainder", "%"},  {"floor_divide", "//"}, {"matmul", "@"},
      {"equal", "=="},     {"not_equal", "!="}, {"less", "<"},          {"less_equal", "<="},
      {"bitwise_or", "|"}, {"bitwise_and", "&"}};
  // These two record their operands in the other order.
  if (operands == 2 && op == "greater") return "$1 > $0";
  if (operands == 2 && op == "greater_equal") return "$1 >= $0";
  if (operands == 1 && op == "negative") return "-$0";
  if (operands == 1 && op == "bitwise_invert") return "~$0";
  const auto found = binary.find(op);
  if (operands != 2 || found == binary.end()) return "";
  return text("$0 ", found->second, " $1");
}

std::shared_ptr<const Trace> trace_of(const Tape& tape) {
  if (tape.trace && tape.trace->steps.size() == tape.size()) return tape.trace;
  const auto trace = std::make_shared<Trace>();
  const TermId unknown_constant = 0;
  trace->terms.push_back({.kind = Term::Kind::constant});
  for (const Tape::Step& step : tape) {
    Term term{.kind = Term::Kind::step, .index = std::ssize(trace->steps), .op = step.op};
    for (const int64_t input : step.inputs) {
      term.operands.push_back(input < 0 ? unknown_constant : trace->steps.at(input).result);
    }
    // Inside another op, such as linear, an operand may have been transposed out of sight.
    if (step.call == step.op) term.notation = operator_notation(step.op, step.inputs.size());
    trace->steps.push_back({.result = std::ssize(trace->terms)});
    trace->terms.push_back(std::move(term));
  }
  return trace;
}

}  // namespace pullback
