// The sums of neighbours' features times their offsets that flex convolution multiplies by its
// weights, and their gradients.
#include "backends/cpu/common/vector.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {
namespace {

/// One cloud's share of a FlexMoments. Moments are taken four at a time, which is all in 3-D.
template <class T>
class Moments {
 public:
  Moments(const FlexMoments& k, int64_t item)
      : k_(k),
        points_(k.neighbors.points),
        count_(k.neighbors.count),
        row_((k.dims + 1) * k.channels),
        ids_(k.neighbors.ids + item * count_ * points_) {
    const int64_t sizes[3] = {k.channels, k.dims, row_};
    for (int i = 0; i < 3; ++i) {
      in_[i] = i == k.arrays.missing ? nullptr : as<T>(k.arrays.in[i]) + item * points_ * sizes[i];
    }
    out_ = as<T>(k.arrays.out) + item * points_ * sizes[k.arrays.missing];
  }

  static double nanoseconds_per_point(const FlexMoments& k) {
    return static_cast<double>(k.neighbors.count * (k.dims + 1)) *
           (1 + 0.02 * static_cast<double>(k.channels));
  }

  void moments() const {
    each_group([&]<int Group>(const Places& places, std::integral_constant<int, Group>) {
      parallel_for(points_, nanoseconds_per_point(k_), [&](int64_t begin, int64_t end) {
        const int64_t channels = k_.channels;
        if (channels <= few) {
          return with_count<few>(channels, [&](auto c) {
            few_moments<c>(places, Group, {begin, end});
          });
        }
        const Scratch<Edge> edges(count_);
        for (int64_t n = begin; n < end; ++n) {
          const Edge* last = list_edges(n, places, in_[0], {0, points_}, edges, channels);
          T* out = out_ + n * row_ + places.first * channels;
          each_span({0, channels}, [&, features = in_[0]]<int Span>(
                                       int64_t c, auto width, std::integral_constant<int, Span>) {
            Vec<T> sums[Group][Span] = {};
            for (const Edge* edge = edges; edge < last; ++edge) {
              for (int v = 0; v < Span; ++v) {
                const Vec<T> feature = load(features + edge->row + c + v * lanes<T>, width);
                for (int p = 0; p < Group; ++p) sums[p][v] += edge->offset[p] * feature;
              }
            }
            PULLBACK_UNROLL
            for (int i = 0; i < Group * Span; ++i) {
              store(out + i / Span * channels + c + i % Span * lanes<T>, sums[i / Span][i % Span],
                    width);
            }
          });
        }
      });
    });
  }

  /// Each task walks all the points in order. It adds to only its own channels or, where those
  /// would share cache lines, its own points.
  void feature_gradient(int ways) const {
    constexpr int64_t line = 128 / sizeof(T);
    const int64_t channels = k_.channels;
    const bool by_channels = channels % (line * ways) == 0;
    parallel_zero(out_, points_ * channels);
    each_group([&]<int Group>(const Places& places, std::integral_constant<int, Group>) {
      if (channels <= few)
        return with_count<few>(channels, [&](auto c) { few_gradient<c>(places, Group); });
      parallel_each(ways, serial_nanoseconds, [&](int64_t part) {
        const Range my_points = by_channels ? Range{0, points_} : nth_part(points_, ways, part);
        const Range my_channels = by_channels ? nth_part(channels, ways, part) : Range{0, channels};
        const Scratch<Edge> edges(count_);
        for (int64_t n = 0; n < points_; ++n) {
          const Edge* last =
              list_edges(n, places, out_ + my_channels.begin, my_points, edges, my_channels.size());
          const T* given = in_[2] + n * row_ + places.first * channels;
          each_span(my_channels, [&, out = out_]<int Span>(int64_t c, auto width,
                                                           std::integral_constant<int, Span>) {
            Vec<T> moments[Group][Span];
            PULLBACK_UNROLL
            for (int i = 0; i < Group * Span; ++i) {
              moments[i / Span][i % Span] =
                  load(given + i / Span * channels + c + i % Span * lanes<T>, width);
            }
            for (const Edge* next = edges; next < last; ++next) {
              const Edge edge = *next;
              for (int v = 0; v < Span; ++v) {
                T* at = out + edge.row + c + v * lanes<T>;
                Vec<T> sum = load(at, width);
                for (int p = 0; p < Group; ++p) sum += edge.offset[p] * moments[p][v];
                store(at, sum, width);
              }
            }
          });
        }
      });
    });
  }

  /// The dot products of a block of points are taken on all threads, and then added in order.
  void position_gradient() const {
    const int64_t dims = k_.dims, channels = k_.channels, pitch = round_up(count_, lanes<T>);
    const int64_t block = std::clamp<int64_t>((1 << 18) / (dims * pitch), 1, points_);
    const Scratch<T> dots(block * dims * pitch);
    std::fill_n(out_, dims * points_, T{});
    for (int64_t first = 0; first < points_; first += block) {
      const int64_t size = std::min(block, points_ - first);
      parallel_each(size, nanoseconds_per_point(k_), [&](int64_t i) {
        for (int64_t slot = 0; slot < count_; slot += lanes<T>) {
          const int64_t slots = std::min<int64_t>(lanes<T>, count_ - slot);
          const T* features[lanes<T>];
          for (int j = 0; j < slots; ++j) features[j] = in_[0] + id(slot + j, first + i) * channels;
          for (int64_t p = 0; p < dims; ++p) {
            const T* moments = in_[2] + (first + i) * row_ + p * channels;
            Vec<T> sums[lanes<T>] = {};
            each_vector<T>(channels, [&](int64_t c, auto width) {
              const Vec<T> moment = load(moments + c, width);
              PULLBACK_UNROLL
              for (int j = 0; j < lanes<T>; ++j) {
                if (j < slots) sums[j] += moment * load(features[j] + c, width);
              }
            });
            store<T>(dots + (i * dims + p) * pitch + slot, sums_of<T>(sums));
          }
        }
      });
      parallel_each(dims, static_cast<double>(size * count_), [&](int64_t p) {
        T* out = out_ + p * points_;
        for (int64_t i = 0; i < size; ++i) {
          T total = 0;
          for (int64_t slot = 1; slot < count_; ++slot) {
            const T dot = dots[(i * dims + p) * pitch + slot];
            out[id(slot, first + i)] += dot;
            total += dot;
          }
          out[id(0, first + i)] -= total;
        }
      });
    }
  }

 private:
  static constexpr int most_in_group = 4, few = 4;
  using Offset = Vec<T, most_in_group>;
  struct Edge {
    Offset offset;
    int64_t row;  // where the neighbour's features start
  };
  /// Each point's coordinates from axis `first` on, side by side. `constant` has the lane after
  /// them.
  struct Places {
    int64_t first;
    const Offset* of;
    Offset constant;
  };

  int64_t id(int64_t slot, int64_t n) const { return ids_[slot * points_ + n]; }

  template <class Body>
  void each_group(const Body& body) const {
    const Scratch<Offset> coordinates(points_);
    for (int64_t first = 0; first <= k_.dims; first += most_in_group) {
      const int64_t axes = std::min<int64_t>(k_.dims - first, most_in_group);
      parallel_for(points_, 1, [&, out = +coordinates](int64_t begin, int64_t end) {
        const int64_t stride = points_, count = axes;
        const T* in = in_[1] + first * stride;
        const auto at = [&](int p, int64_t n) { return p < count ? in[p * stride + n] : T{}; };
        for (int64_t n = begin; n < end; ++n)
          out[n] = Offset{at(0, n), at(1, n), at(2, n), at(3, n)};
      });
      Places places{first, coordinates, {}};
      if (axes < most_in_group) places.constant[axes] = static_cast<T>(k_.constant);
      with_count<most_in_group>(axes + 1, [&](auto group) { body(places, group); });
    }
  }

  /// Calls `body(j, offset)` for each neighbour j of point n, and asks for a later point's `rows`.
  template <class Body>
  PULLBACK_INLINE void each_neighbor(int64_t n, const Places& places, const T* rows,
                                     const Body& body) const {
    const int64_t points = points_, channels = k_.channels, end = count_ * points;
    const int64_t soon = std::min<int64_t>(6, points - 1 - n);
    const int32_t* ids = ids_ + n;
    const Offset *coordinates = places.of, centre = coordinates[*ids] - places.constant;
    for (int64_t at = 0; at < end; at += points) {
      __builtin_prefetch(coordinates + ids[at + soon]);
      __builtin_prefetch(rows + ids[at + soon] * channels);
      body(ids[at], coordinates[ids[at]] - centre);
    }
  }

  /// With few channels, the vectors lie along the moments instead.
  template <int Channels>
  void few_moments(const Places& places, int group, Range points) const {
    for (int64_t n = points.begin; n < points.end; ++n) {
      Offset sums[Channels] = {};
      each_neighbor(n, places, in_[0], [&, features = in_[0]](int64_t j, Offset offset) {
        for (int c = 0; c < Channels; ++c) sums[c] += offset * features[j * Channels + c];
      });
      T* out = out_ + n * row_ + places.first * Channels;
      for (int p = 0; p < most_in_group; ++p) {
        for (int c = 0; p < group && c < Channels; ++c) out[p * Channels + c] = sums[c][p];
      }
    }
  }

  /// On one thread, since the walk is nearly all of the work, and each thread would repeat it.
  template <int Channels>
  void few_gradient(const Places& places, int group) const {
    for (int64_t n = 0; n < points_; ++n) {
      const T* given = in_[2] + n * row_ + places.first * Channels;
      Offset moments[Channels];
      for (int c = 0; c < Channels; ++c) {
        const auto at = [&](int p) { return p < group ? given[p * Channels + c] : T{}; };
        moments[c] = Offset{at(0), at(1), at(2), at(3)};
      }
      each_neighbor(n, places, out_, [&, out = out_](int64_t j, Offset offset) {
        for (int c = 0; c < Channels; ++c) {
          const Offset terms = offset * moments[c];
          out[j * Channels + c] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
      });
    }
  }

  /// Calls `body(first channel, channels per vector, vectors)` across the channels.
  template <class Body>
  PULLBACK_INLINE static void each_span(Range channels, const Body& body) {
    constexpr std::integral_constant<int, vector_registers / 8> span;
    int64_t c = channels.begin;
    for (; c + span * lanes<T> <= channels.end; c += span * lanes<T>) {
      body(c, std::integral_constant<int64_t, lanes<T>>{}, span);
    }
    for (; c < channels.end; c += lanes<T>)
      body(c, channels.end - c, std::integral_constant<int, 1>{});
  }

  /// Lists the neighbours of point n that are among `wanted`, and returns the list's end. It also
  /// asks for `width` elements of the `rows` that a later point will need.
  PULLBACK_INLINE Edge* list_edges(int64_t n, const Places& places, const T* rows, Range wanted,
                                   Edge* next, int64_t width) const {
    const int64_t points = points_, channels = k_.channels, end = count_ * points;
    const int64_t soon = std::min<int64_t>(3, points - 1 - n);
    const auto is_wanted = [&](int64_t j) {
      return static_cast<std::uint64_t>(j - wanted.begin) <
             static_cast<std::uint64_t>(wanted.size());
    };
    const int32_t* ids = ids_ + n;
    const Offset *coordinates = places.of, centre = coordinates[*ids] - places.constant;
    for (int64_t at = 0; at < end; at += points) {
      const int64_t j = ids[at], later = ids[at + soon];
      __builtin_prefetch(coordinates + later);
      prefetch(rows + (is_wanted(later) ? later : wanted.begin) * channels,
               std::min<int64_t>(width, 256 / sizeof(T)));
      *next = {coordinates[j] - centre, j * channels};
      next += is_wanted(j) ? 1 : 0;
    }
    return next;
  }

  const FlexMoments& k_;
  int64_t points_, count_, row_;
  const int32_t* ids_;
  const T* in_[3];
  T* out_;
};

}  // namespace

void run(const FlexMoments& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) {
    const double nanoseconds =
        Moments<T>::nanoseconds_per_point(k) * static_cast<double>(k.neighbors.points);
    parallel_batch(k.neighbors.batch, nanoseconds, [&](int64_t item, int ways) {
      const Moments<T> cloud(k, item);
      if (k.arrays.missing == 0) return cloud.feature_gradient(ways);
      k.arrays.missing == 1 ? cloud.position_gradient() : cloud.moments();
    });
  });
}

}  // namespace pullback::cpu
