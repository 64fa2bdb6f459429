// RAFT's correlation lookup. Averaging and interpolating are linear, so they are applied to the
// second map's features instead of to the all-pairs volume, which is never formed.
#include "ops/correlation_pyramid.h"

#include <bit>
#include <cmath>

#include "autograd/journal.h"
#include "ops/common/lookup_sum.h"
#include "pullback/movement.h"
#include "pullback/pooling.h"

namespace pullback {
namespace {

/// With this radius, a window's furthest cell is still a whole number that a float32 holds.
constexpr int64_t max_radius = 1 << 20;

/// The maps as the kernel reads them: [N, cells, C].
struct Prepared {
  /// False until they are made, and once `backward` has freed their steps. Hold `Node::mutex`.
  bool is_usable() const {
    const auto is_freed = [](const Tensor& x) {
      return x.requires_grad() && !x.node()->is_leaf && !x.node()->pullback;
    };
    return image && !is_freed(image) && !is_freed(vectors);
  }

  Tensor vectors, image;
};

void check_levels_fit(const Shape& maps, int64_t num_levels, const char* side, int64_t length) {
  const int64_t most = std::bit_width(static_cast<std::uint64_t>(length));
  if (num_levels <= most) return;
  throw ValueError("num_levels is ", num_levels, ", but the ", side, " of the maps ", maps,
                   " leaves no pixel on level ", most, ". Use ", most > 0 ? "fewer levels or " : "",
                   "larger maps.");
}

/// Only a flow halves the height, so that is checked at a lookup, unless there is no row at all.
void check_options(const Shape& maps, const LookupOptions& options) {
  check_option("num_levels", options.num_levels, 1);
  check_option("radius", options.radius, 0, max_radius);
  if (maps[2] == 0) check_levels_fit(maps, options.num_levels, "height", 0);
  check_levels_fit(maps, options.num_levels, "width", maps[3]);
}

/// Checks `coords` for maps of this shape, and says whether it has the stereo form.
bool is_along_rows(const Shape& maps, const Tensor& coords, int64_t num_levels) {
  if (coords.shape() == maps.with(1, 1)) return true;
  if (coords.shape() != maps.with(1, 2)) {
    const bool is_last = coords.shape() == Shape{maps[0], maps[2], maps[3], 2};
    throw ValueError("coords must be [N, 2, H, W], or [N, 1, H, W] for stereo, for maps ", maps,
                     ", but is ", coords, ".",
                     is_last ? " If x and y are on the last axis, pass "
                               "permute_dims(coords, (0, 3, 1, 2))."
                             : "");
  }
  check_levels_fit(maps, num_levels, "height", maps[2]);
  return false;
}

/// The lookup itself, in the dtype of its operands.
Tensor look_up(const Shape& maps, const Tensor& vectors, const Tensor& image, const Tensor& coords,
               const LookupOptions& options) {
  const bool along_rows = coords.shape()[1] == 1;
  const int64_t side = 2 * options.radius + 1;
  const Shape out_shape = maps.with(1, options.num_levels * side * (along_rows ? 1 : side));
  out_shape.elements();  // throws if the result is too large

  std::vector<kernel::Level> levels;
  int64_t cells = 0;
  for (int l = 0; l < options.num_levels; ++l) {
    levels.push_back({along_rows ? maps[2] : maps[2] >> l, maps[3] >> l, cells});
    cells += levels.back().height * levels.back().width;
  }
  check_shape("levels", image, {maps[0], cells, maps[1]}, "[N, the cells of all levels, C]");
  const kernel::WindowLookup windows{{image.dtype(), maps[0], maps[2] * maps[3], maps[1], cells},
                                     options.radius,
                                     along_rows,
                                     1 / std::sqrt(std::max<double>(1, maps[1]))};
  const auto run = [windows, levels](auto order, const auto& given, auto& results) {
    kernel::WindowLookup k = windows;
    k.levels = levels;
    set_arrays(k, order, given, results);
    launch(given[LookupSum::points].device(), k);
  };
  const LookupSum sum("correlation_lookup",
                      {coords.shape(), out_shape, image.shape(), vectors.shape()},
                      /*coordinate_axis=*/1, run);
  return sum.derivative(LookupSum::weights, {coords, none, image, vectors});
}

Prepared prepare(const Tensor& fmap1, const Tensor& fmap2, int64_t num_levels, bool along_rows) {
  const auto flat = [](const Tensor& map) {
    const Shape& shape = map.shape();
    return reshape(map, {shape[0], shape[1], shape[2] * shape[3]});
  };
  std::vector<Tensor> levels{flat(fmap2)};
  for (Tensor level = fmap2; std::ssize(levels) < num_levels;) {
    level = avg_pool2d(level, {along_rows ? 1 : 2, 2});
    levels.push_back(flat(level));
  }
  return {matrix_transpose(flat(fmap1)), matrix_transpose(concat(levels, -1))};
}

}  // namespace

struct CorrelationPyramid::State {
  /// The levels depend on the form and the dtype of the coordinates, so they wait for the first
  /// lookup. They are recorded if they would have been when the pyramid was made.
  Prepared prepared(const Precision& precision, bool along_rows) {
    const auto make = [&] {
      const Recording as_when_made(was_recording);
      return prepare(precision.in(fmap1), precision.in(fmap2), options.num_levels, along_rows);
    };
    // Both runs of a recomputed function must take the same steps, so neither may use what is kept.
    if (is_in_journaled_run()) return make();
    Prepared& slot = kept[along_rows ? 1 : 0][precision.compute == DType::float64 ? 1 : 0];
    {
      Prepared stale;  // It is freed after the lock, and before new levels take as much again.
      const std::lock_guard lock(Node::mutex);
      if (slot.is_usable()) return slot;
      std::swap(slot, stale);
    }
    Prepared made = make();
    const std::lock_guard lock(Node::mutex);
    if (!slot.is_usable()) std::swap(slot, made);  // Another thread may have been first.
    return slot;
  }

  Tensor fmap1, fmap2;
  LookupOptions options;
  bool was_recording;
  Prepared kept[2][2];  // by form and dtype
};

CorrelationPyramid::CorrelationPyramid(const Tensor& fmap1, const Tensor& fmap2,
                                       const LookupOptions& options) {
  const Call call("CorrelationPyramid");
  check_shape("fmap1", fmap1, {any_length, any_length, any_length, any_length}, "[N, C, H, W]");
  check_shape("fmap2", fmap2, fmap1.shape(), text("[N, C, H, W] like fmap1 ", fmap1));
  const Precision floats_on_one_device({fmap1, fmap2});
  check_options(fmap1.shape(), options);
  state_ = std::make_shared<State>(State{fmap1, fmap2, options, is_recording()});
}

Tensor CorrelationPyramid::operator()(const Tensor& coords) const {
  const Call call("CorrelationPyramid");
  const Shape& maps = state_->fmap1.shape();
  const bool along_rows = is_along_rows(maps, coords, state_->options.num_levels);
  const Precision precision =
      sampling_precision({state_->fmap1, state_->fmap2}, coords, maps.part(2, 4));
  const auto [vectors, image] = state_->prepared(precision, along_rows);
  return precision.out(look_up(maps, vectors, image, precision.in(coords), state_->options));
}

Tensor lookup_in_levels(const Tensor& fmap1, const Tensor& levels, const Tensor& coords,
                        const LookupOptions& options) {
  const Call call("CorrelationPyramid");
  check_shape("fmap1", fmap1, {any_length, any_length, any_length, any_length}, "[N, H, W, C]");
  const Shape& shape = fmap1.shape();
  const Shape maps{shape[0], shape[3], shape[1], shape[2]};
  check_options(maps, options);
  is_along_rows(maps, coords, options.num_levels);
  const Precision precision = sampling_precision({fmap1, levels}, coords, maps.part(2, 4));
  return precision.out(
      look_up(maps, precision.in(fmap1), precision.in(levels), precision.in(coords), options));
}

Tensor correlation_lookup(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                          const LookupOptions& options) {
  const Call call("correlation_lookup");
  return CorrelationPyramid(fmap1, fmap2, options)(coords);
}

}  // namespace pullback
