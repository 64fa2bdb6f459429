// Prints an array's elements.
#include "core/elements.h"
#include "pullback/array.h"

namespace pullback {
namespace {

std::string format_element(const Array& host, int64_t offset) {
  std::string result;
  kernel::with_dtype(host.dtype(), [&]<class T>(T) {
    const T element = static_cast<const T*>(host.data())[offset];
    if constexpr (std::is_same_v<T, bool>) {
      result = element ? "True" : "False";
    } else if constexpr (std::is_integral_v<T>) {
      result = to_text(element);
    } else {
      result = to_text(kernel::convert<double>(element));
    }
  });
  return result;
}

/// Formats one subarray from `axis` on. `offset` is its flat index over the axes before `axis`.
std::string format_axis(const Array& host, int axis, int64_t offset) {
  const Shape& shape = host.shape();
  if (axis == shape.rank()) return format_element(host, offset);
  constexpr int64_t shown_at_each_end = 3, max_unabridged_size = 200;
  const int64_t length = shape[axis];
  const bool abridged = host.size() > max_unabridged_size && length > 2 * shown_at_each_end;
  const std::string separator =
      axis + 1 == shape.rank() ? ", " : ",\n" + std::string(axis + 1, ' ');
  std::string result = "[";
  for (int64_t i = 0; i < length; ++i) {
    if (i > 0) result += separator;
    if (abridged && i == shown_at_each_end) {
      result += "..." + separator;
      i = length - shown_at_each_end;
    }
    result += format_axis(host, axis + 1, offset * length + i);
  }
  return result + "]";
}

}  // namespace

std::string format_values(const Array& array) {
  return array.size() == 0 ? "[]" : format_axis(array.to(Device()), 0, 0);
}

}  // namespace pullback
