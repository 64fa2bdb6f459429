#include "autograd/gradient_sum.h"

#include "autograd/observers.h"
#include "core/backend.h"
#include "core/kernels/elementwise.h"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback {
namespace {

/// A recorded cast. The engine lies below ops/, so it cannot call `astype` or `add` from there.
Tensor in_dtype(Tensor x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return record(
      "astype", x.array().astype(dtype), {x},
      [from = x.dtype()](const Tensor& g, Needed) { return Gradients{in_dtype(g, from)}; });
}

/// Adding in place spares a third array, where nobody could tell.
bool can_add_in_place(const Tensor& total, const Tensor& term) {
  constexpr int64_t min_elements = 1024;  // Below this, planning the loop costs more than it saves.
  return total.size() >= min_elements && total.array().is_unshared() && !total.requires_grad() &&
         !term.requires_grad() && total.dtype() == term.dtype() && !is_half(term.dtype()) &&
         !observers_want_gradients();
}

}  // namespace

void GradientSum::add(const Tensor& gradient) {
  if (!total_) {
    total_ = gradient;
    return;
  }
  if (can_add_in_place(total_, gradient)) {
    Array sum = total_.array();
    launch(sum.device(), kernel::AddInto{sum.dtype(), plan_loop<1>({sum.size()}, {Shape{1}}),
                                         gradient.array().data(), sum.mutable_data()});
    return;
  }
  const DType wide = is_half(gradient.dtype()) ? DType::float32 : gradient.dtype();
  const Tensor a = in_dtype(total_, wide), b = in_dtype(gradient, wide);
  Array sum = Array::empty(a.shape(), wide, a.device());
  if (const int64_t size = sum.size(); size > 0) {
    launch(a.device(), kernel::Binary{kernel::BinaryOp::add, wide, flat_loop(size, size, size),
                                      a.array().data(), b.array().data(), sum.mutable_data()});
  }
  total_ = record("add", std::move(sum), {a, b}, [](const Tensor& g, Needed) {
    return Gradients{g, g};
  });
}

void GradientSum::add(Selection::Piece piece, const Node& node) {
  piece_elements_ += piece.cotangent.size();
  pieces_.push_back(std::move(piece));
  // Once the pieces are as large as the whole array, filling that at most doubles the work, and
  // waiting longer would only hold memory.
  if (piece_elements_ >= node.shape.elements()) scatter_pieces();
}

/// Adds the waiting pieces to the total, with one scatter for each group that can share one.
void GradientSum::scatter_pieces() {
  for (auto first = pieces_.begin(); first != pieces_.end();) {
    const Selection& leader = *first->selection;
    const auto last = std::stable_partition(first + 1, pieces_.end(), [&](const auto& piece) {
      return leader.joins(*piece.selection);
    });
    add(leader.scatter({first, last}));
    first = last;
  }
  pieces_.clear();
  piece_elements_ = 0;
}

Tensor GradientSum::take(const Node& node) {
  scatter_pieces();
  return total_ ? in_dtype(std::move(total_), node.dtype) : none;
}

}  // namespace pullback
