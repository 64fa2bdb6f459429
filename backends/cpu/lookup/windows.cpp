// The lookup in windows, one level at a time. It has two halves, which meet in an array that holds
// a number for each cell of each query's window. window_products.h goes between that array and the
// channels. This file goes between it and the points, with vectors that run along the queries.
#include "backends/cpu/lookup/window_products.h"

namespace pullback::cpu {
namespace {

/// One level of one item.
template <class T>
class LevelLookup {
 public:
  LevelLookup(const WindowLookup& k, int64_t item, int number, T* windows)
      : k_(k),
        level_(k, number),
        is_first_level_(number == 0),
        first_point_(item * level_.axes() * k.queries),
        first_weight_((item * std::ssize(k.levels) + number) * level_.window_points() * k.queries),
        windows_(windows) {}

  /// Where each query's window starts.
  std::vector<PlacedWindow> places() const {
    std::vector<PlacedWindow> all(k_.queries);
    each_vector<T>(k_.queries, [&](int64_t first, int64_t count) {
      const Taps taps = taps_of(first, count);
      for (int64_t i = 0; i < count; ++i) {
        // A NaN in either coordinate has moved the window out of the image.
        all[first + i] = {first + i, static_cast<int64_t>(taps.x.first[i]),
                          k_.along_rows ? (first + i) / k_.levels[0].width
                                        : static_cast<int64_t>(taps.y.first[i])};
      }
    });
    return all;
  }

  /// From the windows' dot products, computes the derivatives by the weights and the points.
  void blend() const {
    for_each_chunk([&](Range queries, T* chunk) {
      transpose<T>(windows_ + queries.begin * level_.window_cells(), level_.window_cells(), chunk,
                   chunk_pitch, queries.size(), level_.window_cells());
      each_vector<T>(queries.size(), [&](int64_t i, auto count) {
        const int64_t query = queries.begin + i;
        const Taps taps = taps_of(query, count);
        const auto cell = [=](int64_t at) { return load(chunk + at * chunk_pitch + i); };
        if (k_.results.weights != nullptr) {
          const auto emit = [out = as<T>(k_.results.weights) + first_weight_ + query,
                             stride = k_.queries, count](int64_t point, Vec<T> value) {
            prefetch<l2_cache>(out + point * stride + chunk_pitch, 1);
            store(out + point * stride, value, count);
          };
          for (int column = 0; column + 1 < level_.columns; ++column) {
            taps.blend(k_.order[0], k_.order[1], column, cell, emit);
          }
        }
        for (int axis = 0; k_.results.points != nullptr && axis < level_.axes(); ++axis) {
          T* out = as<T>(k_.results.points) + first_point_ + axis * k_.queries + query;
          const Vec<T> slope =
              taps.slope(k_.order[0], k_.order[1], axis, cell, weights_of(query, count));
          store(out, is_first_level_ ? slope : load(out, count) + slope, count);
        }
      });
    });
  }

  /// Fills the windows with the weight that each cell gets from the points that read it.
  void spread() const {
    for_each_chunk([&](Range queries, T* chunk) {
      each_vector<T>(queries.size(), [&](int64_t i, auto count) {
        const Taps taps = taps_of(queries.begin + i, count);
        const auto emit = [=](int64_t at, Vec<T> v) { store(chunk + at * chunk_pitch + i, v); };
        for (int column = 0; column < level_.columns; ++column) {
          taps.spread(k_.order[0], k_.order[1], column, weights_of(queries.begin + i, count), emit);
        }
      });
      transpose<T>(chunk, chunk_pitch, windows_ + queries.begin * level_.window_cells(),
                   level_.window_cells(), level_.window_cells(), queries.size());
    });
  }

  /// Fills each query's vector with 0, or with NaN if that is one of its coordinates.
  void start_vectors(T* vectors) const {
    parallel_each(k_.queries, ns_per_filled_byte * sizeof(T) * static_cast<double>(k_.channels),
                  [&](int64_t query) {
                    std::fill_n(vectors + query * k_.channels, k_.channels,
                                taps_of(query, 1).zero_or_nan()[0]);
                  });
  }

 private:
  using Taps = WindowTaps<T, Vec<T>, VectorRounding>;
  /// A chunk of this many queries, as [cell, query], fits the L1 cache at RAFT's radius of 4.
  static constexpr int64_t chunk_pitch = 48;

  PULLBACK_INLINE Taps taps_of(int64_t query, int64_t count) const {
    const T* x = as<T>(k_.given.points) + first_point_ + query;
    return {level_, load(x, count), k_.along_rows ? Vec<T>{} : load(x + k_.queries, count)};
  }

  /// Each point's weights are a stream of their own, and the processor cannot follow so many. So
  /// this prefetches the next chunk's, as `blend` does.
  template <class Count>
  auto weights_of(int64_t query, Count count) const {
    return [first = as<T>(k_.given.weights) + first_weight_ + query, stride = k_.queries,
            count](int64_t point) {
      prefetch<l2_cache>(first + point * stride + chunk_pitch, 1);
      return load(first + point * stride, count);
    };
  }

  template <class Body>
  void for_each_chunk(const Body& body) const {
    constexpr double ns_per_cell = 0.8;
    const int64_t size = chunk_pitch * level_.window_cells();
    parallel_for(ceil_div(k_.queries, chunk_pitch), ns_per_cell * static_cast<double>(size),
                 [&](int64_t begin, int64_t end) {
                   const Scratch<T> chunk(size);
                   for (int64_t first = begin * chunk_pitch; first < end * chunk_pitch;
                        first += chunk_pitch) {
                     body(Range{first, std::min(first + chunk_pitch, k_.queries)}, chunk);
                   }
                 });
  }

  const WindowLookup& k_;
  WindowLevel<T> level_;
  bool is_first_level_;
  int64_t first_point_, first_weight_;  // offsets in the points and the weights
  T* windows_;
};

template <class T>
void run_item(const WindowLookup& k, int64_t item, int threads) {
  const int64_t image_size = k.cells * k.channels, vectors_size = k.queries * k.channels;
  const auto of_item = [&](auto* array, int64_t size) {
    return array != nullptr ? as<T>(array) + item * size : nullptr;
  };
  const T *image = of_item(k.given.image, image_size),
          *vectors = of_item(k.given.vectors, vectors_size);
  T *by_image = of_item(k.results.image, image_size),
    *by_vectors = of_item(k.results.vectors, vectors_size);
  const bool image_is_finite = by_vectors != nullptr && all_finite(image, image_size);
  const bool vectors_are_finite = by_image != nullptr && all_finite(vectors, vectors_size);
  const Scratch<T> windows(k.queries * WindowLevel<T>(k, 0).window_cells());

  for (int number = 0; number < std::ssize(k.levels); ++number) {
    const WindowLevel<T> level(k, number);
    const int64_t start = level.first_cell * k.channels;
    const LevelLookup<T> lookup(k, item, number, windows);
    const WindowProducts<T> products(level, k.channels, lookup.places());
    if (k.results.weights != nullptr || k.results.points != nullptr) {
      products.dots(image + start, vectors, windows);
      lookup.blend();
    }
    if (by_vectors != nullptr || by_image != nullptr) lookup.spread();
    if (by_vectors != nullptr) {
      if (number == 0) lookup.start_vectors(by_vectors);
      products.gather(windows, image + start, image_is_finite, by_vectors);
    }
    if (by_image != nullptr) {
      parallel_zero(by_image + start, level.height * level.width * k.channels);
      products.scatter(windows, vectors, vectors_are_finite, by_image + start, threads);
    }
  }
}

}  // namespace

void run(const WindowLookup& k) {
  constexpr double ns_per_product = 0.02;
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t cells = k.queries * std::ssize(k.levels) * WindowLevel<T>(k, 0).window_cells();
    parallel_batch(k.batch, static_cast<double>(cells) * (1 + ns_per_product * k.channels),
                   [&](int64_t item, int threads) { run_item<T>(k, item, threads); });
  });
}

}  // namespace pullback::cpu
