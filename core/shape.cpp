#include "pullback/shape.h"

#include "core/kernels/views.h"
#include "pullback/error.h"

namespace pullback {

Shape::Shape(std::span<const int64_t> lengths) {
  for (const int64_t length : lengths) push_back(length);
}

void Shape::push_back(int64_t length) {
  if (rank_ == max_rank) {
    throw ValueError("a tensor can have at most ", max_rank, " axes. Merge some with reshape.");
  }
  lengths_[rank_++] = length;
}

int64_t Shape::elements() const {
  // A length of 0 counts as 1 in the test, so that the strides of an empty array cannot overflow.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t length : *this) {
    if (length < 0) throw ValueError("lengths must not be negative, but the shape is ", *this, ".");
    empty = empty || length == 0;
    if (__builtin_mul_overflow(product, std::max<int64_t>(length, 1), &product) ||
        product > kernel::max_elements) {
      throw MemoryError("a tensor of shape ", *this, " is too large: the limit is 2^56 elements.");
    }
  }
  return empty ? 0 : product;
}

Shape Shape::with(int axis, int64_t length) const {
  Shape changed = *this;
  changed[axis] = length;
  return changed;
}

std::string to_text(const Shape& shape) {
  std::string list;
  for (const int64_t length : shape) list += text(list.empty() ? "" : ", ", length);
  return "[" + list + "]";
}

}  // namespace pullback
