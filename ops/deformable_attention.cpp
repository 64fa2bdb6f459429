// Deformable attention, which is a lookup's derivative by its vectors.
#include "ops/common/lookup_sum.h"
#include "pullback/lookup.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

std::vector<kernel::Level> checked_levels(const Tensor& value, const std::vector<Pair>& shapes) {
  std::vector<kernel::Level> levels;
  int64_t cells = 0;
  for (const Pair shape : shapes) {
    check_option("each height in shapes", shape.h, 1);
    check_option("each width in shapes", shape.w, 1);
    levels.push_back({shape.h, shape.w, cells});
    cells = std::min(cells + shape.h * shape.w, kernel::max_elements + 1);
  }
  if (cells != value.shape()[1]) {
    throw ValueError("value must be [N, S, M, D], where S is the sum of H * W over the ",
                     shapes.size(), " levels in shapes. That sum is ", cells, ", but value is ",
                     value, ".");
  }
  return levels;
}

}  // namespace

Tensor deformable_attention(const Tensor& value, const std::vector<Pair>& shapes,
                            const Tensor& locations, const Tensor& weights) {
  const Call call("deformable_attention");
  check_shape("value", value, {any_length, any_length, any_length, any_length}, "[N, S, M, D]");
  const std::vector<kernel::Level> levels = checked_levels(value, shapes);
  const int64_t batch = value.shape()[0], cells = value.shape()[1], heads = value.shape()[2],
                channels = value.shape()[3];
  check_shape("locations", locations, {batch, any_length, heads, std::ssize(levels), any_length, 2},
              text("[N, Q, M, L, P, 2] for value [N, S, M, D] = ", value,
                   " and L = ", levels.size(), " levels"));
  check_shape("weights", weights, locations.shape().part(0, 5),
              text("[N, Q, M, L, P] for locations ", locations));
  int64_t longest = 0;
  for (const Pair shape : shapes) longest = std::max({longest, shape.h, shape.w});
  const Precision precision = sampling_precision({value, weights}, locations, {longest});

  const int64_t queries = locations.shape()[1];
  const kernel::PointLookup points{{precision.compute, batch, queries, channels, cells},
                                   heads,
                                   locations.shape()[4],
                                   kernel::CoordinateSystem::fractions};
  const auto run = [points, levels](auto order, const auto& given, auto& results) {
    kernel::PointLookup k = points;
    k.levels = levels;
    set_arrays(k, order, given, results);
    launch(given[LookupSum::points].device(), k);
  };
  // With each head's cells side by side, its points stay within a part of the cache.
  const Tensor image = permute_dims(precision.in(value), {0, 2, 1, 3});
  const Tensor factors = expand_dims(precision.in(weights), -1);
  const LookupSum sum(
      "deformable_attention",
      {locations.shape(), factors.shape(), image.shape(), {batch, queries, heads * channels}},
      /*coordinate_axis=*/-1, run);
  return precision.out(
      sum.derivative(LookupSum::vectors, {precision.in(locations), factors, image}));
}

}  // namespace pullback
