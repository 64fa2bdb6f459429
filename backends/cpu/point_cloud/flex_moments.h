// The moments of flex convolution and their gradients, for a range of one cloud's points. A point's
// moment p is the sum over its neighbours of their features times coordinate p of their offset.
//
// Moments are taken in groups of four, which in 3-D is all of them. A point's edges are listed
// once, and then accumulated in a register tile with vectors along the channels.
#pragma once

#include "backends/cpu/common/gemm.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {

/// Features are [points, pitch()] here, so that an edge reads or adds to one row. A matrix of
/// `moments`, or of their `cotangent`, has a row [dims + 1, channels] for each of the given points,
/// and a vector's worth of memory after it.
template <class T>
class Moments {
 public:
  explicit Moments(const FlexConv& k)
      : k_(k),
        points_(k.neighbors.points),
        neighbors_(k.neighbors.count),
        pitch_(has_few_channels() ? k.channels : round_up(k.channels, lanes<T>)),
        coordinates_(groups() * points_),
        ids_((points_ + max_points_ahead) * neighbors_) {
    std::fill_n(ids_ + points_ * neighbors_, max_points_ahead * neighbors_, 0);
  }

  static double ns_per_point(const FlexConv& k) {
    constexpr double ns_per_offset = 0.5, ns_per_multiply_add = 0.03;
    return static_cast<double>(k.neighbors.count * (k.dims + 1)) *
           (ns_per_offset + ns_per_multiply_add * static_cast<double>(k.channels));
  }
  int64_t groups() const { return ceil_div(k_.dims + 1, max_group_size); }
  int64_t pitch() const { return pitch_; }

  /// Turns to cloud number `item` of the batch.
  void select(int64_t item) {
    constexpr double ns_per_pack = 1;
    parallel_transpose<int32_t>(k_.neighbors.ids + item * neighbors_ * points_, points_, ids_,
                                neighbors_, neighbors_, points_);
    if (k_.given.position == nullptr) return;
    for (int64_t first = 0; first <= k_.dims; first += max_group_size) {
      parallel_for(points_, ns_per_pack, [&](int64_t begin, int64_t end) {
        const int64_t stride = points_, axes = k_.dims - first;
        const T* in = as<T>(k_.given.position) + (item * k_.dims + first) * stride;
        Offset* out = coordinates_ + first / max_group_size * stride;
        const auto at = [&](int p, int64_t n) { return p < axes ? in[p * stride + n] : T{}; };
        for (int64_t n = begin; n < end; ++n)
          out[n] = Offset{at(0, n), at(1, n), at(2, n), at(3, n)};
      });
    }
  }

  void gather(const T* features, Range points, MatrixView<T> moments) const {
    each_group([&]<int Size>(const Group& group, Int<Size>) {
      const MatrixView<T> out = moments.from(0, group.first * k_.channels);
      if (!has_few_channels()) return gather_many<Size>(group, features, points, out);
      with_count<few_channels>(k_.channels,
                               [&](auto c) { gather_few<c>(group, Size, features, points, out); });
    });
  }

  /// The transpose of `gather`, which adds to `gradient`. Each thread walks all the points in
  /// order, so every sum has one order. It adds only to its own channels or, where threads would
  /// then share cache lines, only to its own points.
  void scatter(MatrixView<const T> cotangent, Range points, T* gradient, int threads) const {
    constexpr int64_t line_pair = 2 * cache_line_bytes / sizeof(T);  // Lines are fetched in pairs.
    // With short rows, walking the edges is most of the work, and every thread would repeat that.
    if (pitch_ <= line_pair) threads = 1;
    const bool by_channels = threads == 1 || pitch_ % (line_pair * threads) == 0;
    each_group([&]<int Size>(const Group& group, Int<Size>) {
      const MatrixView<const T> in = cotangent.from(0, group.first * k_.channels);
      if (has_few_channels()) {
        return with_count<few_channels>(
            k_.channels, [&](auto c) { scatter_few<c>(group, Size, in, points, gradient); });
      }
      parallel_each(threads, serial_nanoseconds, [&](int64_t part) {
        if (by_channels) {
          return scatter_many<Size>(
              group, in, points, gradient, [](int64_t) { return true; },
              nth_part(pitch_, threads, part));
        }
        const auto is_own = [own = nth_part(points_, threads, part)](int64_t j) {
          return static_cast<std::uint64_t>(j - own.begin) < static_cast<std::uint64_t>(own.size());
        };
        scatter_many<Size>(group, in, points, gradient, is_own, {0, pitch_});
      });
    });
  }

  /// Adds to the position's `gradient` [dims, points]. An edge's offset has the gradient
  /// dot(neighbour's features, cotangent). These are computed on all threads, and then scattered in
  /// order, with one thread per axis.
  void scatter_to_position(MatrixView<const T> cotangent, const T* features, Range points,
                           T* gradient) const {
    constexpr double ns_per_scattered_edge = 1;
    const int64_t dims = k_.dims, slots = round_up(neighbors_, lanes<T>), size = points.size();
    const Scratch<T> buffer(size * dims * slots);
    T* dots = buffer;
    parallel_each(size, ns_per_point(k_), [&](int64_t i) {
      edge_dots(points.begin + i, features, cotangent.at(i, 0), dots + i * dims * slots, slots);
    });
    const double ns_per_axis = ns_per_scattered_edge * static_cast<double>(size * neighbors_);
    parallel_each(dims, ns_per_axis, [&](int64_t p) {
      T* out = gradient + p * points_;
      for (int64_t i = 0; i < size; ++i) {
        T total = 0;
        for (int64_t slot = 1; slot < neighbors_; ++slot) {
          const T dot = dots[(i * dims + p) * slots + slot];
          out[id(slot, points.begin + i)] += dot;
          total += dot;
        }
        out[id(0, points.begin + i)] -= total;  // Offsets are measured from the first neighbour.
      }
    });
  }

 private:
  static constexpr int max_group_size = 4;
  /// So few channels would leave a vector mostly empty, so vectors then lie along the moments.
  static constexpr int few_channels = 4;
  /// How far ahead of a point the rows of its neighbours are prefetched, if they are short.
  static constexpr int64_t max_points_ahead = 6;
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

  bool has_few_channels() const { return k_.channels <= few_channels; }
  int64_t id(int64_t slot, int64_t n) const { return ids_[n * neighbors_ + slot]; }

  /// Calls `body(group, Int<its number of moments>)` for each group in turn.
  template <class Body>
  void each_group(const Body& body) const {
    for (int64_t first = 0; first <= k_.dims; first += max_group_size) {
      const int64_t axes = k_.dims - first;
      Group group{first, coordinates_ + first / max_group_size * points_, {}};
      if (axes < max_group_size) group.constant[axes] = static_cast<T>(k_.constant);
      with_count<max_group_size>(axes + 1, [&](auto size) { body(group, size); });
    }
  }

  /// Calls `body(j, offset, later)` for each neighbour j of point n. `later` is the same neighbour
  /// of the point that lies `points_ahead`, whose row the body should prefetch.
  template <class Body>
  PULLBACK_INLINE void each_neighbor(int64_t n, const Group& group, int64_t points_ahead,
                                     const Body& body) const {
    const int64_t count = neighbors_, ahead = points_ahead * count;
    const int32_t* ids = ids_ + n * count;
    const Offset *coordinates = group.coordinates, centre = coordinates[*ids] - group.constant;
    for (const int32_t* end = ids + count; ids < end; ++ids) {
      const int64_t j = *ids, later = ids[ahead];
      __builtin_prefetch(coordinates + later);
      body(j, coordinates[j] - centre, later);
    }
  }

  template <int Channels>
  void gather_few(const Group& group, int size, const T* features, Range points,
                  MatrixView<T> moments) const {
    T* out = moments.data;
    for (int64_t n = points.begin; n < points.end; ++n, out += moments.row_stride) {
      Offset sums[Channels] = {};
      each_neighbor(n, group, max_points_ahead, [&](int64_t j, Offset offset, int64_t later) {
        __builtin_prefetch(features + later * Channels);
        for (int c = 0; c < Channels; ++c) sums[c] += offset * features[j * Channels + c];
      });
      for (int p = 0; p < max_group_size; ++p) {
        for (int c = 0; p < size && c < Channels; ++c) out[p * Channels + c] = sums[c][p];
      }
    }
  }

  template <int Channels>
  void scatter_few(const Group& group, int size, MatrixView<const T> cotangent, Range points,
                   T* gradient) const {
    const T* in = cotangent.data;
    for (int64_t n = points.begin; n < points.end; ++n, in += cotangent.row_stride) {
      Offset moments[Channels];
      for (int c = 0; c < Channels; ++c) {
        const auto at = [&](int p) { return p < size ? in[p * Channels + c] : T{}; };
        moments[c] = Offset{at(0), at(1), at(2), at(3)};
      }
      each_neighbor(n, group, max_points_ahead, [&](int64_t j, Offset offset, int64_t later) {
        __builtin_prefetch(gradient + later * Channels);
        for (int c = 0; c < Channels; ++c) {
          const Offset terms = offset * moments[c];
          gradient[j * Channels + c] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
      });
    }
  }

  template <int Size>
  void gather_many(const Group& group, const T* features, Range points,
                   MatrixView<T> moments) const {
    const int64_t channels = k_.channels;
    const Scratch<Edge> buffer(neighbors_);
    Edge* edges = buffer;
    T* out = moments.data;
    for (int64_t n = points.begin; n < points.end; ++n, out += moments.row_stride) {
      const Edge* last =
          list_edges(n, group, features, channels, edges, [](int64_t) { return true; });
      each_tile({0, pitch_}, [&]<int Vectors>(int64_t c, Int<Vectors>) {
        Vec<T> sums[Size][Vectors] = {};
        for (const Edge* edge = edges; edge < last; ++edge) {
          for (int v = 0; v < Vectors; ++v) {
            const Vec<T> feature = load_once(features + edge->row + c + v * lanes<T>);
            for (int p = 0; p < Size; ++p) sums[p][v] += edge->offset[p] * feature;
          }
        }
        PULLBACK_UNROLL
        for (int i = 0; i < Size * Vectors; ++i) {
          const int p = i / Vectors, v = i % Vectors;
          const int64_t count = v + 1 < Vectors ? lanes<T> : channels - c - v * lanes<T>;
          store(out + p * channels + c + v * lanes<T>, sums[p][v], count);
        }
      });
    }
  }

  /// Lanes past the last channel read on into the next moment, and add to a row's padding.
  template <int Size, class IsOwn>
  void scatter_many(const Group& group, MatrixView<const T> cotangent, Range points, T* gradient,
                    const IsOwn& is_own, Range own_channels) const {
    const int64_t channels = k_.channels;
    const Scratch<Edge> buffer(neighbors_);
    Edge* edges = buffer;
    const T* in = cotangent.data;
    for (int64_t n = points.begin; n < points.end; ++n, in += cotangent.row_stride) {
      const Edge* last =
          list_edges(n, group, gradient + own_channels.begin, own_channels.size(), edges, is_own);
      each_tile(own_channels, [&]<int Vectors>(int64_t c, Int<Vectors>) {
        Vec<T> moments[Size][Vectors];
        PULLBACK_UNROLL
        for (int i = 0; i < Size * Vectors; ++i) {
          const int p = i / Vectors, v = i % Vectors;
          moments[p][v] = load(in + p * channels + c + v * lanes<T>);
        }
        for (const Edge* next = edges; next < last; ++next) {
          const Edge edge = *next;
          for (int v = 0; v < Vectors; ++v) {
            T* to = gradient + edge.row + c + v * lanes<T>;
            Vec<T> sum = load(to);
            for (int p = 0; p < Size; ++p) sum += edge.offset[p] * moments[p][v];
            store(to, sum);
          }
        }
      });
    }
  }

  /// dots[p * slots + slot] = dot(features of n's neighbour `slot`, cotangent of n's moment p).
  PULLBACK_INLINE void edge_dots(int64_t n, const T* features, const T* cotangent, T* dots,
                                 int64_t slots) const {
    const int64_t dims = k_.dims, channels = k_.channels;
    for (int64_t slot = 0; slot < neighbors_; slot += lanes<T>) {
      const T* rows[lanes<T>];
      for (int j = 0; j < lanes<T>; ++j) {  // Spare lanes repeat the last neighbour.
        const int64_t own_slot = std::min(slot + j, neighbors_ - 1);
        rows[j] = features + id(own_slot, n) * pitch_;
        __builtin_prefetch(features + id(own_slot, n + max_points_ahead / 2) * pitch_);
      }
      for (int64_t p = 0; p < dims; ++p) {
        Vec<T> sums[lanes<T>] = {};
        each_vector<T>(channels, [&](int64_t c, auto width) {
          const Vec<T> moment = load(cotangent + p * channels + c, width);
          PULLBACK_UNROLL
          for (int j = 0; j < lanes<T>; ++j) sums[j] += moment * load(rows[j] + c, width);
        });
        store(dots + p * slots + slot, horizontal_sums<T>(sums));
      }
    }
  }

  /// Calls `body(first channel, Int<vectors>)` for each register tile of whole vectors.
  template <class Body>
  PULLBACK_INLINE static void each_tile(Range channels, const Body& body) {
    constexpr int vectors = vector_registers / 2 / max_group_size;  // It takes half the registers.
    int64_t c = channels.begin;
    for (; c + vectors * lanes<T> <= channels.end; c += vectors * lanes<T>) body(c, Int<vectors>{});
    for (; c < channels.end; c += lanes<T>) body(c, Int<1>{});
  }

  /// Lists from `next` on the edges from point n to the neighbours that are `wanted`, and returns
  /// the list's end. It prefetches `width` elements of the `rows` that a later point will need.
  template <class Wanted>
  PULLBACK_INLINE Edge* list_edges(int64_t n, const Group& group, const T* rows, int64_t width,
                                   Edge* next, const Wanted& wanted) const {
    // The hardware prefetcher takes over on a row that is longer than a few cache lines.
    constexpr int64_t line = cache_line_bytes / sizeof(T), max_lines = 4;
    const int64_t pitch = pitch_;
    each_neighbor(n, group, max_points_ahead / 2, [&](int64_t j, Offset offset, int64_t later) {
      // Another thread's row must not be taken from its cache.
      const T* row = wanted(later) ? rows + later * pitch : reinterpret_cast<const T*>(next);
      PULLBACK_UNROLL
      for (int i = 0; i < max_lines; ++i) {
        if (i == 0 || i * line < width) __builtin_prefetch(row + i * line);
      }
      *next = {offset, j * pitch};
      next += wanted(j) ? 1 : 0;
    });
    return next;
  }

  const FlexConv& k_;
  int64_t points_, neighbors_, pitch_;
  Scratch<Offset> coordinates_;  // [group, points]
  Scratch<int32_t> ids_;  // [points, neighbours], and zeros for the prefetches past the last point
};

}  // namespace pullback::cpu
