// The moments of flex convolution and their gradients. A point's moment p is the sum over its
// neighbours of their features times coordinate p of their offset.
//
// Moments are taken in groups of four, which in 3-D is all of them. A point's edges are listed
// once, and then accumulated in a register tile with vectors along the channels.
#include "backends/cpu/common/vector.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {
namespace {

/// One cloud of the batch.
template <class T>
class Moments {
 public:
  Moments(const FlexMoments& k, int64_t item)
      : k_(k),
        points_(k.neighbors.points),
        neighbors_(k.neighbors.count),
        moments_size_((k.dims + 1) * k.channels),
        ids_(k.neighbors.ids + item * neighbors_ * points_) {
    const auto item_of = [&](const void* array, int64_t per_point) {
      return array == nullptr ? nullptr : as<T>(array) + item * points_ * per_point;
    };
    features_ = item_of(k.arrays.first, k.channels);
    position_ = item_of(k.arrays.second, k.dims);
    cotangent_ = item_of(k.arrays.output, moments_size_);
    int64_t result_per_point = moments_size_;
    if (k.arrays.missing == Missing::first) result_per_point = k.channels;
    if (k.arrays.missing == Missing::second) result_per_point = k.dims;
    out_ = as<T>(k.arrays.result) + item * points_ * result_per_point;
  }

  static double ns_per_point(const FlexMoments& k) {
    constexpr double ns_per_offset = 1, ns_per_multiply_add = 0.02;
    return static_cast<double>(k.neighbors.count * (k.dims + 1)) *
           (ns_per_offset + ns_per_multiply_add * static_cast<double>(k.channels));
  }

  void forward() const {
    each_group([&]<int Size>(const Group& group, Int<Size>) {
      parallel_for(points_, ns_per_point(k_), [&](int64_t begin, int64_t end) {
        if (k_.channels > few_channels) return forward_many<Size>(group, {begin, end});
        with_count<few_channels>(k_.channels, [&](auto c) {
          forward_few<c>(group, Size, {begin, end});
        });
      });
    });
  }

  /// Each thread walks all the points in order, so every sum has one order. It adds only to its own
  /// channels or, where threads would then share cache lines, only to its own points.
  void feature_gradient(int threads) const {
    constexpr int64_t line_pair = 2 * cache_line_bytes / sizeof(T);  // Lines are fetched in pairs.
    const int64_t channels = k_.channels;
    const bool by_channels = channels % (line_pair * threads) == 0;
    parallel_zero(out_, points_ * channels);
    each_group([&]<int Size>(const Group& group, Int<Size>) {
      if (channels <= few_channels)
        return with_count<few_channels>(channels, [&](auto c) { gradient_few<c>(group, Size); });
      parallel_each(threads, serial_nanoseconds, [&](int64_t part) {
        const Range own_points = by_channels ? Range{0, points_} : nth_part(points_, threads, part);
        const Range own_channels =
            by_channels ? nth_part(channels, threads, part) : Range{0, channels};
        gradient_many<Size>(group, own_points, own_channels);
      });
    });
  }

  /// An edge's offset has the gradient dot(neighbour's features, cotangent). These are computed for
  /// a block of points on all threads, and then scattered in order, with one thread per axis.
  void position_gradient() const {
    constexpr int64_t max_block_elements = 1 << 18;  // This bounds the scratch memory.
    constexpr double ns_per_scattered_edge = 1;
    const int64_t dims = k_.dims, pitch = round_up(neighbors_, lanes<T>);
    const int64_t block = std::clamp<int64_t>(max_block_elements / (dims * pitch), 1, points_);
    const Scratch<T> dots(block * dims * pitch);
    std::fill_n(out_, dims * points_, T{});
    for (int64_t first = 0; first < points_; first += block) {
      const int64_t size = std::min(block, points_ - first);
      parallel_each(size, ns_per_point(k_),
                    [&](int64_t i) { edge_dots(first + i, dots + i * dims * pitch, pitch); });
      const double ns_per_axis = ns_per_scattered_edge * static_cast<double>(size * neighbors_);
      parallel_each(dims, ns_per_axis, [&](int64_t p) {
        T* out = out_ + p * points_;
        for (int64_t i = 0; i < size; ++i) {
          T total = 0;
          for (int64_t slot = 1; slot < neighbors_; ++slot) {
            const T dot = dots[(i * dims + p) * pitch + slot];
            out[id(slot, first + i)] += dot;
            total += dot;
          }
          out[id(0, first + i)] -= total;  // Offsets are measured from the first neighbour.
        }
      });
    }
  }

 private:
  static constexpr int max_group_size = 4;
  /// So few channels would leave a vector mostly empty, so vectors then lie along the moments.
  static constexpr int few_channels = 4;
  using Offset = Vec<T, max_group_size>;
  struct Edge {
    Offset offset;
    int64_t row;  // where the neighbour's features start
  };
  /// The moments from number `first` on. `coordinates` has a vector of those axes for each point,
  /// and `constant` is 0 but in the lane after the last axis, if that is in this group.
  struct Group {
    int64_t first;
    const Offset* coordinates;
    Offset constant;
  };

  int64_t id(int64_t slot, int64_t n) const { return ids_[slot * points_ + n]; }

  /// Calls `body(group, Int<its number of moments>)` for each group in turn.
  template <class Body>
  void each_group(const Body& body) const {
    constexpr double ns_per_pack = 1;
    const Scratch<Offset> buffer(points_);
    Offset* coordinates = buffer;
    for (int64_t first = 0; first <= k_.dims; first += max_group_size) {
      const int64_t axes = std::min<int64_t>(k_.dims - first, max_group_size);
      parallel_for(points_, ns_per_pack, [&, out = coordinates](int64_t begin, int64_t end) {
        const int64_t stride = points_, count = axes;
        const T* in = position_ + first * stride;
        const auto at = [&](int p, int64_t n) { return p < count ? in[p * stride + n] : T{}; };
        for (int64_t n = begin; n < end; ++n)
          out[n] = Offset{at(0, n), at(1, n), at(2, n), at(3, n)};
      });
      Group group{first, coordinates, {}};
      if (axes < max_group_size) group.constant[axes] = static_cast<T>(k_.constant);
      with_count<max_group_size>(axes + 1, [&](auto size) { body(group, size); });
    }
  }

  /// Calls `body(j, offset)` for each neighbour j of point n. It prefetches the `rows` of the
  /// neighbours of a later point.
  template <class Body>
  PULLBACK_INLINE void each_neighbor(int64_t n, const Group& group, const T* rows,
                                     const Body& body) const {
    const int64_t points = points_, channels = k_.channels, end = neighbors_ * points;
    constexpr int64_t points_ahead = 6;  // Points take little time here, so it looks far ahead.
    const int64_t ahead = std::min(points_ahead, points - 1 - n);
    const int32_t* ids = ids_ + n;
    const Offset *coordinates = group.coordinates, centre = coordinates[*ids] - group.constant;
    for (int64_t at = 0; at < end; at += points) {
      __builtin_prefetch(coordinates + ids[at + ahead]);
      __builtin_prefetch(rows + ids[at + ahead] * channels);
      body(ids[at], coordinates[ids[at]] - centre);
    }
  }

  template <int Channels>
  void forward_few(const Group& group, int size, Range points) const {
    for (int64_t n = points.begin; n < points.end; ++n) {
      Offset sums[Channels] = {};
      each_neighbor(n, group, features_, [&, features = features_](int64_t j, Offset offset) {
        for (int c = 0; c < Channels; ++c) sums[c] += offset * features[j * Channels + c];
      });
      T* out = out_ + n * moments_size_ + group.first * Channels;
      for (int p = 0; p < max_group_size; ++p) {
        for (int c = 0; p < size && c < Channels; ++c) out[p * Channels + c] = sums[c][p];
      }
    }
  }

  /// This runs on one thread, since walking the edges is nearly all of the work, and every thread
  /// would repeat that.
  template <int Channels>
  void gradient_few(const Group& group, int size) const {
    for (int64_t n = 0; n < points_; ++n) {
      const T* cotangent = cotangent_ + n * moments_size_ + group.first * Channels;
      Offset moments[Channels];
      for (int c = 0; c < Channels; ++c) {
        const auto at = [&](int p) { return p < size ? cotangent[p * Channels + c] : T{}; };
        moments[c] = Offset{at(0), at(1), at(2), at(3)};
      }
      each_neighbor(n, group, out_, [&, out = out_](int64_t j, Offset offset) {
        for (int c = 0; c < Channels; ++c) {
          const Offset terms = offset * moments[c];
          out[j * Channels + c] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
      });
    }
  }

  template <int Size>
  void forward_many(const Group& group, Range points) const {
    const int64_t channels = k_.channels;
    const T* features = features_;
    const Scratch<Edge> edges(neighbors_);
    for (int64_t n = points.begin; n < points.end; ++n) {
      const Edge* last = list_edges(n, group, features, {0, points_}, edges, channels);
      T* out = out_ + n * moments_size_ + group.first * channels;
      each_tile({0, channels}, [&]<int Vectors>(int64_t c, auto width, Int<Vectors>) {
        Vec<T> sums[Size][Vectors] = {};
        for (const Edge* edge = edges; edge < last; ++edge) {
          for (int v = 0; v < Vectors; ++v) {
            const Vec<T> feature = load(features + edge->row + c + v * lanes<T>, width);
            for (int p = 0; p < Size; ++p) sums[p][v] += edge->offset[p] * feature;
          }
        }
        PULLBACK_UNROLL
        for (int i = 0; i < Size * Vectors; ++i) {
          const int p = i / Vectors, v = i % Vectors;
          store(out + p * channels + c + v * lanes<T>, sums[p][v], width);
        }
      });
    }
  }

  template <int Size>
  void gradient_many(const Group& group, Range own_points, Range own_channels) const {
    const int64_t channels = k_.channels;
    T* out = out_;
    const Scratch<Edge> edges(neighbors_);
    for (int64_t n = 0; n < points_; ++n) {
      const Edge* last =
          list_edges(n, group, out + own_channels.begin, own_points, edges, own_channels.size());
      const T* cotangent = cotangent_ + n * moments_size_ + group.first * channels;
      each_tile(own_channels, [&]<int Vectors>(int64_t c, auto width, Int<Vectors>) {
        Vec<T> moments[Size][Vectors];
        PULLBACK_UNROLL
        for (int i = 0; i < Size * Vectors; ++i) {
          const int p = i / Vectors, v = i % Vectors;
          moments[p][v] = load(cotangent + p * channels + c + v * lanes<T>, width);
        }
        for (const Edge* next = edges; next < last; ++next) {
          const Edge edge = *next;
          for (int v = 0; v < Vectors; ++v) {
            T* to = out + edge.row + c + v * lanes<T>;
            Vec<T> sum = load(to, width);
            for (int p = 0; p < Size; ++p) sum += edge.offset[p] * moments[p][v];
            store(to, sum, width);
          }
        }
      });
    }
  }

  /// dots[p * pitch + slot] = dot(features of n's neighbour `slot`, cotangent of n's moment p).
  PULLBACK_INLINE void edge_dots(int64_t n, T* dots, int64_t pitch) const {
    const int64_t dims = k_.dims, channels = k_.channels;
    for (int64_t slot = 0; slot < neighbors_; slot += lanes<T>) {
      const int64_t slots = std::min<int64_t>(lanes<T>, neighbors_ - slot);
      const T* features[lanes<T>];
      for (int j = 0; j < slots; ++j) features[j] = features_ + id(slot + j, n) * channels;
      for (int64_t p = 0; p < dims; ++p) {
        const T* cotangent = cotangent_ + n * moments_size_ + p * channels;
        Vec<T> sums[lanes<T>] = {};
        each_vector<T>(channels, [&](int64_t c, auto width) {
          const Vec<T> moment = load(cotangent + c, width);
          PULLBACK_UNROLL
          for (int j = 0; j < lanes<T>; ++j) {
            if (j < slots) sums[j] += moment * load(features[j] + c, width);
          }
        });
        store(dots + p * pitch + slot, horizontal_sums<T>(sums));
      }
    }
  }

  /// Calls `body(first channel, channels per vector, Int<vectors>)` for each register tile.
  template <class Body>
  PULLBACK_INLINE static void each_tile(Range channels, const Body& body) {
    constexpr int vectors = vector_registers / 2 / max_group_size;  // It takes half the registers.
    int64_t c = channels.begin;
    for (; c + vectors * lanes<T> <= channels.end; c += vectors * lanes<T>)
      body(c, std::integral_constant<int64_t, lanes<T>>{}, Int<vectors>{});
    for (; c < channels.end; c += lanes<T>) body(c, channels.end - c, Int<1>{});
  }

  /// Lists from `next` on the edges from point n to neighbours in `wanted`, and returns the list's
  /// end. It prefetches `width` elements of the `rows` that a later point will need.
  PULLBACK_INLINE Edge* list_edges(int64_t n, const Group& group, const T* rows, Range wanted,
                                   Edge* next, int64_t width) const {
    const int64_t points = points_, channels = k_.channels, end = neighbors_ * points;
    // The hardware prefetcher takes over on a row that is longer than a few cache lines.
    constexpr int64_t points_ahead = 3, max_prefetched = 4 * cache_line_bytes / sizeof(T);
    const int64_t ahead = std::min(points_ahead, points - 1 - n);
    const auto is_wanted = [&](int64_t j) {
      return static_cast<std::uint64_t>(j - wanted.begin) <
             static_cast<std::uint64_t>(wanted.size());
    };
    const int32_t* ids = ids_ + n;
    const Offset *coordinates = group.coordinates, centre = coordinates[*ids] - group.constant;
    for (int64_t at = 0; at < end; at += points) {
      const int64_t j = ids[at], later = ids[at + ahead];
      __builtin_prefetch(coordinates + later);
      prefetch(rows + (is_wanted(later) ? later : wanted.begin) * channels,
               std::min(width, max_prefetched));
      *next = {coordinates[j] - centre, j * channels};
      next += is_wanted(j) ? 1 : 0;
    }
    return next;
  }

  const FlexMoments& k_;
  int64_t points_;
  int64_t neighbors_, moments_size_;  // per point
  const int32_t* ids_;
  const T *features_, *position_, *cotangent_;  // The missing one is null.
  T* out_;
};

}  // namespace

void run(const FlexMoments& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) {
    const double ns_per_cloud =
        Moments<T>::ns_per_point(k) * static_cast<double>(k.neighbors.points);
    parallel_batch(k.neighbors.batch, ns_per_cloud, [&](int64_t item, int threads) {
      const Moments<T> cloud(k, item);
      switch (k.arrays.missing) {
        case Missing::first: return cloud.feature_gradient(threads);
        case Missing::second: return cloud.position_gradient();
        case Missing::output: return cloud.forward();
      }
    });
  });
}

}  // namespace pullback::cpu
