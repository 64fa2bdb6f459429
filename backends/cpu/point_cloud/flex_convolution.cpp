// Flex convolution and its gradients, a block of points at a time, so that the block's moments and
// their cotangent never leave the cache:
//
//   moments   = gather(features, position)      output  = weights moments'
//   cotangent = output' weights                 weights += output moments
//   features, position += scatter(cotangent)
//
// A thread takes whole clouds. Where there are too few of those, all threads work on a round of
// several blocks of one cloud, a step at a time.
#include <optional>

#include "backends/cpu/point_cloud/flex_moments.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {
namespace {

template <class T>
constexpr int64_t panel_width = int64_t{gemm_tile_vectors} * lanes<T>;

/// The distance between rows of `width` elements at which a column spreads over all of the cache's
/// sets: an odd number of lines, unless the rows are short.
template <class T>
int64_t spread_pitch(int64_t width) {
  constexpr int64_t line = cache_line_bytes / sizeof(T);
  return width <= 2 * line ? width : round_up(width, line) | line;
}

/// The right operand [depth, width] of many products, packed once into contiguous panels.
template <class T>
class PackedMatrix {
 public:
  PackedMatrix(MatrixView<const T> b, int64_t depth, int64_t width)
      : depth_(depth), width_(width), panels_(depth * round_up(width, panel_width<T>)) {
    const double ns_per_panel = ns_per_copied_element * static_cast<double>(depth * panel_width<T>);
    parallel_each(ceil_div(width, panel_width<T>), ns_per_panel, [&](int64_t i) {
      const int64_t x = i * panel_width<T>, count = std::min(panel_width<T>, width - x);
      T* panel = panels_ + x * depth;
      if (count < panel_width<T>) std::fill_n(panel, depth * panel_width<T>, T{});
      if (b.column_stride != 1) {
        return transpose(b.at(0, x), b.column_stride, panel, panel_width<T>, count, depth);
      }
      for (int64_t r = 0; r < depth; ++r) copy_short(b.at(r, x), count, panel + r * panel_width<T>);
    });
  }

  /// out = a times this matrix.
  void multiply(MatrixView<const T> a, int64_t rows, MatrixView<T> out) const {
    constexpr int64_t max_depth = 256;  // So much of a panel stays in the first cache.
    for (int64_t first = 0; first < depth_; first += max_depth) {
      for (int64_t x = 0; x < width_; x += panel_width<T>) {
        const T* panel = panels_ + x * depth_ + first * panel_width<T>;
        gemm_tile<T>(a.from(0, first), {panel, panel_width<T>}, out.from(0, x), rows,
                     std::min(max_depth, depth_ - first), std::min(panel_width<T>, width_ - x),
                     first > 0 ? WriteMode::add : WriteMode::overwrite);
      }
    }
  }

 private:
  int64_t depth_, width_;
  Scratch<T> panels_;
};

/// What all threads share: the packed weights, and how the work is cut, which depends only on the
/// shapes. The weights' gradient is the sum of some partial sums. Each covers a few blocks of a
/// group of clouds, which is one cloud unless they are small and many.
template <class T>
struct Plan {
  /// A partial sum is kept in T, which drifts over more additions than this.
  static constexpr int64_t max_blocks_per_partial = 64;

  explicit Plan(const FlexConv& k) : depth((k.dims + 1) * k.channels) {
    // A block's moments and outputs take part of the second cache. It is a whole number of register
    // tiles and of cache lines, and the longest keeps a sum over its points accurate.
    constexpr int64_t block_bytes = 192 << 10, block_step = 48, max_block = 8 * block_step;
    const int64_t fitting = block_bytes / int64_t{sizeof(T)} / (depth + k.outputs);
    block = std::clamp(fitting - fitting % block_step, 2 * block_step, max_block);
    block = std::min(block, k.neighbors.points);
    blocks = ceil_div(k.neighbors.points, block);

    constexpr int64_t min_groups = 16;  // These are enough to share among threads.
    group_size = std::min(k.neighbors.batch / min_groups, max_blocks_per_partial / blocks);
    group_size = std::max<int64_t>(group_size, 1);
    groups = ceil_div(k.neighbors.batch, group_size);
    partials_per_group = ceil_div(blocks, max_blocks_per_partial);

    const MatrixView<const T> weights{as<T>(k.given.weights), depth},
        transposed{weights.data, 1, depth};
    if (k.results.output) to_output.emplace(transposed, depth, k.outputs);
    if (k.results.features || k.results.position) to_cotangent.emplace(weights, k.outputs, depth);
  }

  int64_t depth;          // moments per point
  int64_t block, blocks;  // points per block, and blocks per cloud
  int64_t group_size, groups, partials_per_group;
  std::optional<PackedMatrix<T>> to_output, to_cotangent;
};

/// Works through one group of clouds, with the memory that this takes.
template <class T>
class Worker {
 public:
  Worker(const FlexConv& k, const Plan<T>& plan, int threads)
      : k_(k),
        plan_(plan),
        threads_(threads),
        points_(k.neighbors.points),
        round_(threads == 1 ? 1 : std::min(blocks_per_thread * threads, plan.blocks)),
        moments_(k),
        reads_features_(k.results.output || k.results.weights || k.results.position),
        pitch_(spread_pitch<T>(plan.depth)),
        given_pitch_(spread_pitch<T>(plan.block)),
        result_pitch_(spread_pitch<T>(round_up(k.outputs, lanes<T>))),
        features_(reads_features_ ? points_ * moments_.pitch() : 0),
        features_gradient_(k.results.features ? points_ * moments_.pitch() : 0),
        rows_(round_ * plan.block * pitch_ + lanes<T>),
        given_(k.given.output ? round_ * k.outputs * given_pitch_ : 0),
        results_(k.results.output ? round_ * plan.block * result_pitch_ : 0) {
    // Whole vectors are read from the ends of rows, where a stray subnormal would be slow.
    parallel_zero<T>(rows_, round_ * plan.block * pitch_ + lanes<T>);
    if (reads_features_ && moments_.pitch() > k.channels) {
      parallel_zero<T>(features_, points_ * moments_.pitch());
    }
  }

  /// `partials` are the group's partial sums, of which earlier clouds have filled `blocks_done`.
  void run_cloud(int64_t item, T* partials, int64_t blocks_done) {
    const int64_t channels = k_.channels, pitch = moments_.pitch();
    item_ = item;
    moments_.select(item);
    if (reads_features_) {
      parallel_transpose<T>(of_cloud(k_.given.features, channels), points_, features_, pitch,
                            channels, points_);
    }
    if (k_.results.features) parallel_zero<T>(features_gradient_, points_ * pitch);
    if (k_.results.position)
      parallel_zero(of_cloud(k_.results.position, k_.dims), k_.dims * points_);

    for (int64_t first = 0; first < plan_.blocks; first += round_) {
      const Range round{first * plan_.block, std::min((first + round_) * plan_.block, points_)};
      if (k_.results.output || k_.results.weights) gather(round);
      if (k_.results.weights) add_to_weights(round, partials, blocks_done + first);
      if (k_.results.features || k_.results.position) scatter(round);
    }

    if (k_.results.features) {
      parallel_transpose<T>(features_gradient_, pitch, of_cloud(k_.results.features, channels),
                            points_, points_, channels);
    }
  }

  static double ns_per_point(const FlexConv& k) {
    return Moments<T>::ns_per_point(k) +
           static_cast<double>(k.outputs) *
               (ns_per_copied_element +
                ns_per_multiply_add * static_cast<double>((k.dims + 1) * k.channels));
  }

 private:
  /// In a shared round, so that waiting for the slowest thread at each step costs little.
  static constexpr int64_t blocks_per_thread = 4;
  static constexpr double ns_per_multiply_add = 0.025;

  /// This cloud's part of an array [batch, rows, points].
  template <class Data>
  auto* of_cloud(Data* array, int64_t rows) const {
    return as<T>(array) + item_ * rows * points_;
  }
  /// The round's block number `slot`: its points, their moments or cotangent, and a copy of their
  /// given outputs [outputs, points].
  Range points_of(Range round, int64_t slot) const {
    const int64_t begin = round.begin + slot * plan_.block;
    return {begin, std::min(begin + plan_.block, round.end)};
  }
  T* rows_of(int64_t slot) const { return rows_ + slot * plan_.block * pitch_; }
  T* given_of(int64_t slot) const { return given_ + slot * k_.outputs * given_pitch_; }

  template <class Body>
  void each_block(Range round, const Body& body) const {
    parallel_each(ceil_div(round.size(), plan_.block),
                  ns_per_point(k_) * static_cast<double>(plan_.block),
                  [&](int64_t slot) { body(slot, points_of(round, slot)); });
  }

  /// In place, the rows of the given output lie so far apart that they would evict each other.
  void copy_given(int64_t slot, Range points) const {
    constexpr int64_t rows_ahead = 2;
    const T* from = of_cloud(k_.given.output, k_.outputs) + points.begin;
    for (int64_t o = 0; o < k_.outputs; ++o, from += points_) {
      if (o + rows_ahead < k_.outputs) prefetch(from + rows_ahead * points_, points.size());
      copy_short(from, points.size(), given_of(slot) + o * given_pitch_);
    }
  }

  /// Computes the round's moments and, if it is wanted, their output.
  void gather(Range round) const {
    each_block(round, [&](int64_t slot, Range points) {
      moments_.gather(features_, points, {rows_of(slot), pitch_});
      if (k_.results.weights) copy_given(slot, points);
      if (!k_.results.output) return;
      T* result = results_ + slot * plan_.block * result_pitch_;
      plan_.to_output->multiply({rows_of(slot), pitch_}, points.size(), {result, result_pitch_});
      transpose<T>(result, result_pitch_, of_cloud(k_.results.output, k_.outputs) + points.begin,
                   points_, points.size(), k_.outputs);
    });
  }

  /// Threads take tiles of the weights' gradient, and add the round's blocks to them in order.
  void add_to_weights(Range round, T* partials, int64_t blocks_done) const {
    constexpr int64_t height = int64_t{16} * gemm_tile_rows, width = panel_width<T>;
    constexpr int64_t max_blocks = Plan<T>::max_blocks_per_partial;
    const int64_t depth = plan_.depth, outputs = k_.outputs, columns = ceil_div(depth, width);
    const double ns_per_tile =
        ns_per_multiply_add * static_cast<double>(std::min(height, outputs) * width * round.size());
    parallel_each(ceil_div(outputs, height) * columns, ns_per_tile, [&](int64_t tile) {
      const int64_t y = tile / columns * height, x = tile % columns * width;
      for (int64_t slot = 0; slot * plan_.block < round.size(); ++slot) {
        const int64_t number = blocks_done + slot;
        T* out = partials + (number / max_blocks * outputs + y) * depth + x;
        gemm_tile<T>({given_of(slot) + y * given_pitch_, given_pitch_}, {rows_of(slot) + x, pitch_},
                     {out, depth}, std::min(height, outputs - y), points_of(round, slot).size(),
                     std::min(width, depth - x),
                     number % max_blocks > 0 ? WriteMode::add : WriteMode::overwrite);
      }
    });
  }

  /// Computes the cotangent of the round's moments in their place, and scatters it.
  void scatter(Range round) const {
    each_block(round, [&](int64_t slot, Range points) {
      if (!k_.results.weights) copy_given(slot, points);
      plan_.to_cotangent->multiply({given_of(slot), 1, given_pitch_}, points.size(),
                                   {rows_of(slot), pitch_});
    });
    // Groups of moments take turns within each scatter. Where there are several, the order of the
    // sums must not depend on the round's length, which the threads decide.
    const int64_t step = moments_.groups() > 1 ? plan_.block : round.size();
    for (int64_t i = 0; k_.results.features && i < round.size(); i += step) {
      const Range points{round.begin + i, std::min(round.begin + i + step, round.end)};
      moments_.scatter({rows_ + i * pitch_, pitch_}, points, features_gradient_, threads_);
    }
    if (k_.results.position) {
      moments_.scatter_to_position({rows_, pitch_}, features_, round,
                                   of_cloud(k_.results.position, k_.dims));
    }
  }

  const FlexConv& k_;
  const Plan<T>& plan_;
  int threads_;
  int64_t points_, round_, item_ = 0;  // `round_` counts blocks
  Moments<T> moments_;
  bool reads_features_;
  int64_t pitch_, given_pitch_, result_pitch_;  // of `rows_`, `given_` and `results_`
  Scratch<T> features_, features_gradient_;     // of one cloud, with a row for each point
  Scratch<T> rows_, given_, results_;           // of one round
};

template <class T>
void run_as(const FlexConv& k) {
  const Plan<T> plan(k);
  const int64_t size = k.outputs * plan.depth, count = plan.groups * plan.partials_per_group;
  const bool has_parts = k.results.weights && count > 1;
  const Scratch<T> parts(has_parts ? count * size : 0);
  T* partials = has_parts ? parts : as<T>(k.results.weights);

  const double ns_per_group =
      Worker<T>::ns_per_point(k) * static_cast<double>(plan.group_size * k.neighbors.points);
  parallel_batch(plan.groups, ns_per_group, [&](int64_t group, int threads) {
    Worker<T> worker(k, plan, threads);
    T* own_partials = partials + (has_parts ? group * plan.partials_per_group * size : 0);
    const int64_t first = group * plan.group_size;
    for (int64_t i = 0; i < std::min(plan.group_size, k.neighbors.batch - first); ++i)
      worker.run_cloud(first + i, own_partials, i * plan.blocks);
  });
  if (has_parts) launch(Device(), Sum{k.dtype, {1, count, size}, partials, k.results.weights});
}

}  // namespace

void run(const FlexConv& k) {
  with_float(k.dtype, [&]<class T>(T) { run_as<T>(k); });
}

}  // namespace pullback::cpu
