// Exact nearest neighbours, by a balanced k-d tree. Each node splits its points at the median of
// their widest axis. A search keeps its best candidates in a max-heap, visits the nearer child
// first, and skips any node whose bounding box cannot hold a better candidate than the worst one.
#include <memory>
#include <numeric>
#include <vector>

#include "backends/cpu/point_cloud/oriented_box.h"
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
class KdTree {
 public:
  /// With `for_far_queries`, nodes also get an `OrientedBox`, if there are few enough dimensions.
  template <class T>
  KdTree(const T* position, int64_t dims, int64_t points, bool for_far_queries)
      : dims_(dims),
        points_(points),
        leaves_(leaf_count(points)),
        has_oriented_boxes_(for_far_queries && dims <= OrientedBox::max_dims),
        ids_(points),
        coordinates_(dims * points),
        boxes_(2 * leaves_ * 2 * dims),
        oriented_boxes_(has_oriented_boxes_ ? 2 * leaves_ : 0),
        far_distances_(has_oriented_boxes_ ? 2 * leaves_ : 0),
        lowest_ids_(2 * leaves_) {
    std::iota<int32_t*>(ids_, ids_ + points, 0);
    std::copy_n<const T*, int64_t, double*>(position, dims * points, coordinates_);
    // The nodes of a level are independent, and take equal parts of the points.
    constexpr double ns_per_point = 20, ns_per_coordinate = 1;
    const double ns_per_level = (ns_per_point + ns_per_coordinate * dims) * points;
    for (int64_t nodes = 1; nodes <= leaves_; nodes *= 2) {
      parallel_each(nodes, ns_per_level / nodes, [&](int64_t i) {
        const Range range{start(i, nodes), start(i + 1, nodes)};
        const int64_t widest = find_bounds(nodes + i, range);
        if (nodes < leaves_) split(range, start(2 * i + 1, 2 * nodes), widest);
      });
    }
  }

  /// The point at `index` in the tree's order.
  int32_t id(int64_t index) const { return ids_[index]; }
  double coordinate(int64_t axis, int64_t index) const {
    return coordinates_[axis * points_ + index];
  }

  /// Fills `heap` with the points nearest to `query`, in order. The point `skipped` is left out.
  void search(const double* query, int32_t skipped, std::vector<Candidate>& heap) const {
    std::fill(heap.begin(), heap.end(), Candidate{INFINITY, INT32_MAX});
    if (!heap.empty()) visit(root, skipped, query, heap);
    std::sort(heap.begin(), heap.end());
  }

 private:
  static constexpr int64_t root = 1;
  /// Larger leaves prune less, but their distances are computed in vectors.
  static constexpr int64_t leaf_size = 32;

  static int64_t leaf_count(int64_t points) {
    int64_t leaves = 1;
    while (leaves * leaf_size < points) leaves *= 2;
    return leaves;
  }
  /// Where node i of a level of `nodes` nodes starts in the tree's order.
  int64_t start(int64_t i, int64_t nodes) const { return i * points_ / nodes; }

  /// Stores a node's bounding boxes and lowest id, and returns its widest axis.
  int64_t find_bounds(int64_t node, Range range) {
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
    if (has_oriented_boxes_) {
      const OrientedBox* oriented = std::construct_at(
          oriented_boxes_ + node, coordinates_ + range.begin, points_, dims_, range.size());
      far_distances_[node] = oriented->is_thin(dims_) ? oriented->squared_diagonal() : INFINITY;
    }
    lowest_ids_[node] = ids_[range.begin];
    return widest;
  }

  /// Reorders `range` so that the points before `middle` are the lowest along axis `widest`. The
  /// partition is stable, so each node's ids keep rising, and among equal keys the first go left.
  void split(Range range, int64_t middle, int64_t widest) {
    const int64_t size = range.size(), left = middle - range.begin;
    const double* keys = coordinates_ + widest * points_ + range.begin;
    std::vector<double> buffer(keys, keys + size);
    std::nth_element(buffer.begin(), buffer.begin() + left, buffer.end());
    const double median = buffer[left];
    int64_t ties_to_left =
        left - std::count_if(keys, keys + size, [&](double key) { return key < median; });
    std::vector<int32_t> destinations(size), ids(ids_ + range.begin, ids_ + range.end);
    for (int64_t i = 0, low = 0, high = left; i < size; ++i) {
      const bool tie = keys[i] == median && ties_to_left-- > 0;
      const int64_t goes_left = (keys[i] < median) | tie;
      destinations[i] = static_cast<int32_t>(goes_left != 0 ? low : high);
      low += goes_left;
      high += 1 - goes_left;
    }
    for (int64_t i = 0; i < size; ++i) ids_[range.begin + destinations[i]] = ids[i];
    for (int64_t d = 0; d < dims_; ++d) {
      double* axis = coordinates_ + d * points_ + range.begin;
      for (int64_t i = 0; i < size; ++i) buffer[destinations[i]] = axis[i];
      std::copy(buffer.begin(), buffer.end(), axis);
    }
  }

  /// A lower bound on every candidate in the node.
  Candidate lower_bound(int64_t node, const double* query) const {
    const double* box = boxes_ + node * 2 * dims_;
    double distance = 0;
    for (int64_t d = 0; d < dims_; ++d) {
      const double gap = query[d] - std::min(std::max(query[d], box[2 * d]), box[2 * d + 1]);
      distance += gap * gap;
    }
    if (has_oriented_boxes_ && distance > far_distances_[node]) {
      distance = std::max(distance, oriented_boxes_[node].lower_bound(query, dims_));
    }
    return {distance, lowest_ids_[node]};
  }

  void visit(int64_t node, int32_t skipped, const double* query,
             std::vector<Candidate>& heap) const {
    if (node >= leaves_) return scan_leaf(node, skipped, query, heap);
    const Candidate bounds[2] = {lower_bound(2 * node, query), lower_bound(2 * node + 1, query)};
    const int nearer = bounds[1] < bounds[0] ? 1 : 0;
    for (const int child : {nearer, 1 - nearer}) {
      if (bounds[child] < heap[0]) visit(2 * node + child, skipped, query, heap);
    }
  }

  void scan_leaf(int64_t node, int32_t skipped, const double* query,
                 std::vector<Candidate>& heap) const {
    const int64_t first = start(node - leaves_, leaves_),
                  size = start(node - leaves_ + 1, leaves_) - first;
    double distances[leaf_size] = {};
    for (int64_t d = 0; d < dims_; ++d) {
      const double* axis = coordinates_ + d * points_ + first;
      for (int64_t i = 0; i < size; ++i)
        distances[i] += (query[d] - axis[i]) * (query[d] - axis[i]);
    }
    // The points that are close enough are listed without a branch, which would often mispredict.
    int64_t close[leaf_size], count = 0;
    for (int64_t i = 0; i < size; ++i) {
      close[count] = i;
      count += distances[i] <= heap[0].distance ? 1 : 0;
    }
    for (int64_t j = 0; j < count; ++j) {
      const Candidate candidate{distances[close[j]], ids_[first + close[j]]};
      if (candidate < heap[0] && candidate.id != skipped) replace_worst(heap, candidate);
    }
  }

  /// Replaces the heap's top, and sifts the new entry down.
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
  bool has_oriented_boxes_;
  Scratch<int32_t> ids_;
  Scratch<double> coordinates_;  // [dims, points], in the tree's order
  Scratch<double> boxes_;        // [node, dims, low or high]
  Scratch<OrientedBox> oriented_boxes_;
  Scratch<double> far_distances_;  // squared, beyond which a node's oriented box is worth testing
  Scratch<int32_t> lowest_ids_;
};

}  // namespace

void run(const Knn& k) {
  with_float(k.dtype, [&]<class T>(T) {
    constexpr double ns_per_search = 200, ns_per_neighbor = 60;
    const double ns_per_query = ns_per_search + ns_per_neighbor * static_cast<double>(k.k);
    const int64_t count = k.query_count, size = count * k.k;
    const double ns_per_cloud = ns_per_query * static_cast<double>(std::max(count, k.points));
    const bool are_own_points = k.queries == nullptr;
    parallel_batch(k.batch, ns_per_cloud, [&](int64_t item, int /*threads*/) {
      const KdTree tree(as<T>(k.position) + item * k.dims * k.points, k.dims, k.points,
                        /*for_far_queries=*/!are_own_points);
      // Results are gathered as [queries, k], so that the tree's order scatters one write, not k.
      const Scratch<int32_t> ids(size);
      const Scratch<T> distances(size);
      parallel_for(count, ns_per_query, [&](int64_t begin, int64_t end) {
        std::vector<Candidate> nearest(are_own_points ? k.k - 1 : k.k);
        std::vector<double> query(k.dims);
        for (int64_t i = begin; i < end; ++i) {
          // The cloud's own points go in the tree's order, in which each search is like the last.
          for (int64_t d = 0; d < k.dims; ++d) {
            query[d] = are_own_points ? tree.coordinate(d, i)
                                      : as<T>(k.queries)[(item * k.dims + d) * count + i];
          }
          const int32_t self = are_own_points ? tree.id(i) : -1;
          tree.search(query.data(), self, nearest);
          int64_t at = (are_own_points ? self : i) * k.k;
          const auto append = [&](const Candidate& neighbor) {
            ids[at] = neighbor.id;
            distances[at++] = static_cast<T>(std::sqrt(neighbor.distance));
          };
          if (are_own_points) append({0, self});
          for (const Candidate& other : nearest) append(other);
        }
      });
      parallel_transpose<int32_t>(ids, k.k, k.ids + item * size, count, count, k.k);
      parallel_transpose<T>(distances, k.k, as<T>(k.distances) + item * size, count, count, k.k);
    });
  });
}

}  // namespace pullback::cpu
