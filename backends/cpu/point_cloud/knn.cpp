// Exact nearest neighbours, by a balanced k-d tree.
#include <numeric>
#include <vector>

#include "backends/cpu/common/support.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {
namespace {

struct Candidate {
  double distance;  // squared
  int32_t id;
  bool operator<(const Candidate& other) const {
    return distance < other.distance || (distance == other.distance && id < other.id);
  }
};

/// Node 1 is the root, and node n has children 2n and 2n + 1. Equal coordinates are split by id,
/// and each node knows its lowest id, so that a search among duplicates prunes like any other.
class Tree {
 public:
  template <class T>
  Tree(const T* position, int64_t dims, int64_t points)
      : dims_(dims),
        points_(points),
        leaves_(leaf_count(points)),
        order_(points),
        coordinates_(dims * points),
        boxes_(2 * leaves_ * 2 * dims),
        lowest_(2 * leaves_) {
    std::iota<int32_t*>(order_, order_ + points, 0);
    std::copy_n<const T*, int64_t, double*>(position, dims * points, coordinates_);
    for (int64_t nodes = 1; nodes <= leaves_; nodes *= 2) {
      parallel_each(nodes, (20.0 + dims) * points / nodes, [&](int64_t i) {
        build(nodes + i, {edge(i, nodes), edge(i + 1, nodes)}, edge(2 * i + 1, 2 * nodes));
      });
    }
  }

  int32_t id(int64_t place) const { return order_[place]; }

  /// Fills `heap` with the nearest others of the point at `place` in the tree's order.
  void search(int64_t place, std::vector<Candidate>& heap, double* query) const {
    std::fill(heap.begin(), heap.end(), Candidate{INFINITY, INT32_MAX});
    for (int64_t d = 0; d < dims_; ++d) query[d] = coordinates_[d * points_ + place];
    if (!heap.empty()) visit(1, place, query, heap);
    std::sort(heap.begin(), heap.end());
  }

 private:
  static constexpr int64_t leaf_size = 32;

  static int64_t leaf_count(int64_t points) {
    int64_t leaves = 1;
    while (leaves * leaf_size < points) leaves *= 2;
    return leaves;
  }
  int64_t edge(int64_t i, int64_t nodes) const { return i * points_ / nodes; }

  void build(int64_t node, Range range, int64_t middle) {
    double* box = boxes_ + node * 2 * dims_;
    int64_t widest = 0;
    for (int64_t d = 0; d < dims_; ++d) {
      const double* axis = coordinates_ + d * points_;
      double low = axis[range.begin], high = low;
      for (int64_t i = range.begin; i < range.end; ++i) {
        low = std::min(low, axis[i]);
        high = std::max(high, axis[i]);
      }
      box[2 * d] = low;
      box[2 * d + 1] = high;
      if (high - low > box[2 * widest + 1] - box[2 * widest]) widest = d;
    }
    lowest_[node] = order_[range.begin];
    if (node >= leaves_) return;

    // Stable partitions keep each node's ids rising, so among equal keys the first go left.
    const int64_t size = range.size(), left = middle - range.begin;
    const double* keys = coordinates_ + widest * points_ + range.begin;
    std::vector<double> spare(keys, keys + size);
    std::nth_element(spare.begin(), spare.begin() + left, spare.end());
    const double median = spare[left];
    int64_t ties =
        left - std::count_if(keys, keys + size, [&](double key) { return key < median; });
    std::vector<int32_t> places(size), ids(order_ + range.begin, order_ + range.end);
    for (int64_t i = 0, low = 0, high = left; i < size; ++i) {
      const bool tie = keys[i] == median && ties-- > 0;
      const int64_t goes_left = (keys[i] < median) | tie;
      places[i] = static_cast<int32_t>(goes_left != 0 ? low : high);
      low += goes_left;
      high += 1 - goes_left;
    }
    for (int64_t i = 0; i < size; ++i) order_[range.begin + places[i]] = ids[i];
    for (int64_t d = 0; d < dims_; ++d) {
      double* axis = coordinates_ + d * points_ + range.begin;
      for (int64_t i = 0; i < size; ++i) spare[places[i]] = axis[i];
      std::copy(spare.begin(), spare.end(), axis);
    }
  }

  /// No point of the node comes before this.
  Candidate bound(int64_t node, const double* query) const {
    const double* box = boxes_ + node * 2 * dims_;
    double distance = 0;
    for (int64_t d = 0; d < dims_; ++d) {
      const double gap = query[d] - std::min(std::max(query[d], box[2 * d]), box[2 * d + 1]);
      distance += gap * gap;
    }
    return {distance, lowest_[node]};
  }

  void visit(int64_t node, int64_t self, const double* query, std::vector<Candidate>& heap) const {
    if (node < leaves_) {
      const Candidate bounds[2] = {bound(2 * node, query), bound(2 * node + 1, query)};
      const int near = bounds[1] < bounds[0] ? 1 : 0;
      for (const int child : {near, 1 - near}) {
        if (bounds[child] < heap[0]) visit(2 * node + child, self, query, heap);
      }
      return;
    }
    const int64_t first = edge(node - leaves_, leaves_),
                  size = edge(node - leaves_ + 1, leaves_) - first;
    double distances[leaf_size] = {};
    for (int64_t d = 0; d < dims_; ++d) {
      const double* axis = coordinates_ + d * points_ + first;
      for (int64_t i = 0; i < size; ++i)
        distances[i] += (query[d] - axis[i]) * (query[d] - axis[i]);
    }
    int64_t close[leaf_size], count = 0;
    for (int64_t i = 0; i < size; ++i) {
      close[count] = i;
      count += distances[i] <= heap[0].distance ? 1 : 0;
    }
    for (int64_t j = 0; j < count; ++j) {
      const Candidate candidate{distances[close[j]], order_[first + close[j]]};
      if (candidate < heap[0] && first + close[j] != self) replace_worst(heap, candidate);
    }
  }

  static void replace_worst(std::vector<Candidate>& heap, Candidate candidate) {
    size_t hole = 0;
    for (size_t child = 1; child < heap.size(); child = 2 * hole + 1) {
      child += child + 1 < heap.size() && heap[child] < heap[child + 1] ? 1 : 0;
      if (!(candidate < heap[child])) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = candidate;
  }

  int64_t dims_, points_, leaves_;
  Scratch<int32_t> order_;
  Scratch<double> coordinates_;  // [dims, points], in the tree's order
  Scratch<double> boxes_;        // [node, dims, low or high]
  Scratch<int32_t> lowest_;
};

}  // namespace

void run(const Knn& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const double per_point = 200 + 60 * static_cast<double>(k.k);
    parallel_batch(k.batch, per_point * static_cast<double>(k.points), [&](int64_t item, int) {
      const Tree tree(as<T>(k.position) + item * k.dims * k.points, k.dims, k.points);
      // By point first: the tree's order would scatter over k rows of the result at once.
      const int64_t size = k.points * k.k;
      const Scratch<int32_t> ids(size);
      const Scratch<T> distances(size);
      parallel_for(k.points, per_point, [&](int64_t begin, int64_t end) {
        std::vector<Candidate> nearest(k.k - 1);
        std::vector<double> query(k.dims);
        for (int64_t place = begin; place < end; ++place) {
          tree.search(place, nearest, query.data());
          int64_t at = tree.id(place) * k.k;
          ids[at] = tree.id(place);
          distances[at] = 0;
          for (const Candidate& other : nearest) {
            ids[++at] = other.id;
            distances[at] = static_cast<T>(std::sqrt(other.distance));
          }
        }
      });
      parallel_transpose<int32_t>(ids, k.k, k.ids + item * size, k.points, k.points, k.k);
      parallel_transpose<T>(distances, k.k, as<T>(k.distances) + item * size, k.points, k.points,
                            k.k);
    });
  });
}

}  // namespace pullback::cpu
