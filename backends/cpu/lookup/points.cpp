// The lookup at free points. It runs sampling's own loops along the channels, with each point's
// weight folded into the weights of its taps, so that no sampled value is ever stored.
#include "backends/cpu/sampling/along_channels.h"
#include "core/lookup_taps.h"

namespace pullback::cpu {
namespace {

constexpr double ns_per_point = 6, ns_per_channel = 0.3;

int64_t points_per_head(const PointLookup& k) { return std::ssize(k.levels) * k.points_per_level; }

/// Up to `chunk_points` consecutive queries of one image, which is one head of one item. Their
/// coordinates and weights are transposed to [point, query], so that vectors run along the queries.
template <class T>
class QueryChunk {
 public:
  QueryChunk(const PointLookup& k, int64_t image, int64_t chunk)
      : k_(k),
        first_cell_(image * k.cells),
        first_vector_((image / k.heads * k.queries + chunk * chunk_points) * k.heads +
                      image % k.heads),
        count_(std::min(chunk_points, k.queries - chunk * chunk_points)),
        pitch_(round_up(count_, lanes<T>) + lanes<T>),
        coordinates_(2 * points_per_head(k) * pitch_),
        weights_(points_per_head(k) * pitch_) {
    read(k.given.points, 2, coordinates_);
    if (k.given.weights != nullptr) read(k.given.weights, 1, weights_);
  }

  /// Computes the derivative by the vectors, which is the weighted sum of the samples.
  void gather() {
    for_each_point(/*with_slopes=*/false, [&](const Point& point) {
      fold_in_weights(point, /*drop_nan_points=*/false);
      point.loops.sample(as<T>(k_.given.image) + point.level_start,
                         vectors(as<T>(k_.results.vectors)),
                         point.number == 0 ? WriteMode::overwrite : WriteMode::add);
    });
  }

  /// With `with_dots`, it computes the derivatives by the weights and the points. Unless `rows` is
  /// empty, it adds the derivative by the image to the rows `rows[l]` of each level l.
  void adjoint(bool with_dots, std::span<const Range> rows) {
    for_each_point(with_dots && k_.results.points != nullptr, [&](const Point& point) {
      alignas(64) T by_weight[chunk_points];
      if (with_dots) differentiate(point, by_weight);
      const Range owned = rows.empty() ? Range{} : rows[point.number / k_.points_per_level];
      if (point.taps.layers.begin < owned.end && point.taps.layers.end > owned.begin) {
        fold_in_weights(point, /*drop_nan_points=*/true);
        point.loops.template splat</*DropNan=*/false>(
            vectors(as<T>(k_.given.vectors)), as<T>(k_.results.image) + point.level_start, owned);
      }
      if (with_dots) std::copy_n(by_weight, count_, weights_ + point.number * pitch_);
    });
    if (with_dots && k_.results.points != nullptr) write(coordinates_, 2, k_.results.points);
    if (with_dots && k_.results.weights != nullptr) write(weights_, 1, k_.results.weights);
  }

 private:
  static constexpr int64_t tap_pitch = ChunkTaps<T>::pitch;
  static constexpr int taps_per_point = 4;

  /// The same point of each query.
  struct Point {
    int64_t number;       // among those of a query's head
    int64_t level_start;  // the offset of its level in the image
    const ChunkTaps<T>& taps;
    const AlongChannels<T>& loops;
  };

  template <class Body>
  void for_each_point(bool with_slopes, const Body& body) {
    int64_t number = 0;
    for (const Level& level : k_.levels) {
      const Sampling sampling = level_sampling(k_, level);
      ChunkTaps<T> taps(sampling, with_slopes);
      const AlongChannels<T> loops(taps, k_.channels, pixel_count(sampling));
      for (int64_t p = 0; p < k_.points_per_level; ++p, ++number) {
        taps.compute({coordinates_ + 2 * number * pitch_, pitch_}, count_, k_.channels);
        body(Point{number, (first_cell_ + level.first_cell) * k_.channels, taps, loops});
      }
    }
  }

  void fold_in_weights(const Point& point, bool drop_nan_points) const {
    const T* weights = weights_ + point.number * pitch_;
    for (int t = 0; t < taps_per_point; ++t) {
      T* taps = point.taps.weights + t * tap_pitch;
      for (int64_t i = 0; i < count_; i += lanes<T>) {
        Vec<T> tap = load(taps + i);
        if (drop_nan_points) tap = tap == tap ? tap : Vec<T>{};
        store(taps + i, weighted(tap, load(weights + i)));
      }
    }
  }

  /// Gives the derivative by the point's weight, and replaces its coordinates by that by them.
  void differentiate(const Point& point, T* by_weight) {
    alignas(64) T dots[taps_per_point * tap_pitch], slopes[2 * tap_pitch];
    point.loops.dots(as<T>(k_.given.image) + point.level_start, vectors(as<T>(k_.given.vectors)),
                     dots);
    for (int64_t i = 0; i < count_; i += lanes<T>) {
      Vec<T> sum{};
      for (int t = 0; t < taps_per_point; ++t) {
        sum += weighted(load(point.taps.weight(t) + i), load(dots + t * tap_pitch + i));
      }
      store(by_weight + i, sum);
    }
    if (k_.results.points == nullptr) return;
    point.taps.template weigh_dots</*Side=*/2, /*Rank=*/2>(dots, slopes, /*accumulate=*/false);
    for (int64_t i = 0; i < count_; i += lanes<T>) {
      const Vec<T> weight = load(weights_ + point.number * pitch_ + i);
      const Vec<T> zero_or_nan = load(point.taps.weight(0) + i) * 0;
      for (int axis = 0; axis < 2; ++axis) {
        const Vec<T> slope = load(slopes + axis * tap_pitch + i);
        store(coordinates_ + (2 * point.number + axis) * pitch_ + i,
              (slope != 0 ? weighted(weight, slope) : slope) + zero_or_nan);
      }
    }
  }

  template <class Element>
  Rows<Element> vectors(Element* all) const {
    return {all + first_vector_ * k_.channels, k_.heads * k_.channels};
  }

  /// These move the chunk's part of an array that has `per_point` numbers for each point.
  void read(const void* array, int per_point, T* to) const {
    const int64_t width = per_point * points_per_head(k_);
    transpose(as<T>(array) + first_vector_ * width, k_.heads * width, to, pitch_, count_, width);
  }
  void write(const T* from, int per_point, void* array) const {
    const int64_t width = per_point * points_per_head(k_);
    transpose(from, pitch_, as<T>(array) + first_vector_ * width, k_.heads * width, width, count_);
  }

  const PointLookup& k_;
  int64_t first_cell_, first_vector_, count_, pitch_;
  Scratch<T> coordinates_, weights_;
};

/// For each level, the rows to which thread `part` of `parts` adds. Each thread goes through the
/// points in the same order, so the cuts change no sum. They are quantiles of a sample of the
/// points, since a band of a convolution reaches only a few rows.
template <class T>
std::vector<Range> rows_of_part(const PointLookup& k, int64_t image, int64_t part, int64_t parts) {
  constexpr int64_t sample_size = 61;  // A prime does not fall into step with a convolution's taps.
  std::vector<Range> rows;
  for (const Level& level : k.levels) {
    const AxisRule<T> rule(level_sampling(k, level), 1);
    int64_t sample[sample_size] = {};
    for (int64_t i = 0; parts > 1 && i < sample_size; ++i) {
      const int64_t query = image / k.heads * k.queries + k.queries * i / sample_size;
      const int64_t point = (query * k.heads + image % k.heads) * points_per_head(k) +
                            std::ssize(rows) * k.points_per_level + i % k.points_per_level;
      const T y = as<T>(k.given.points)[2 * point + 1];
      sample[i] = static_cast<int64_t>(rule.template taps<2>(y).start) + 1;
    }
    std::ranges::sort(sample);
    rows.push_back({part == 0 ? 0 : sample[sample_size * part / parts],
                    part + 1 == parts ? level.height : sample[sample_size * (part + 1) / parts]});
  }
  return rows;
}

template <class T>
void run_as(const PointLookup& k) {
  const int64_t chunks = ceil_div(k.queries, chunk_points), image_size = k.cells * k.channels;
  const double ns_per_image = (ns_per_point + ns_per_channel * static_cast<double>(k.channels)) *
                              static_cast<double>(k.queries * points_per_head(k));
  const bool with_dots = k.results.points != nullptr || k.results.weights != nullptr;
  parallel_batch(k.batch * k.heads, ns_per_image, [&](int64_t image, int threads) {
    // A thread that has an image to itself finds each point's taps once for all its derivatives.
    const bool in_one_pass = threads == 1 && k.results.image != nullptr;
    if (k.results.vectors != nullptr || (with_dots && !in_one_pass)) {
      parallel_each(chunks, ns_per_image / static_cast<double>(chunks), [&](int64_t chunk) {
        QueryChunk<T> queries(k, image, chunk);
        if (k.results.vectors != nullptr) queries.gather();
        if (with_dots && !in_one_pass) queries.adjoint(with_dots, {});
      });
    }
    if (k.results.image == nullptr) return;
    if (!k.add_to_image) parallel_zero(as<T>(k.results.image) + image * image_size, image_size);
    parallel_each(threads, ns_per_image, [&](int64_t part) {
      const std::vector<Range> rows = rows_of_part<T>(k, image, part, threads);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        QueryChunk<T>(k, image, chunk).adjoint(with_dots && in_one_pass, rows);
      }
    });
  });
}

}  // namespace

void run(const PointLookup& k) {
  with_float(k.dtype, [&]<class T>(T) { run_as<T>(k); });
}

}  // namespace pullback::cpu
