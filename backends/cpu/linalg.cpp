// Linear systems, each solved whole by one thread.
#include "backends/cpu/common/support.h"
#include "core/elimination.h"

namespace pullback::cpu {
namespace {

/// Up to this size, which covers affine maps of space, the loops are unrolled for each n.
constexpr int largest_unrolled = 4;

/// `Size` is n, or `largest_unrolled + 1` for any larger n.
template <class T, int Size>
void solve_systems(const Solve& k, int64_t begin, int64_t end) {
  const int64_t n = Size <= largest_unrolled ? Size : k.n;
  const Scratch<T> lu(n * n), x(n * k.columns);
  const auto solve_each = [&](auto columns) {
    for (int64_t item = begin; item < end; ++item) {
      solve_system<T>(k, item, {lu, n, 1}, {x, columns, 1});
    }
  };
  // One right-hand side, and the inverse, are common enough for loops of a known length.
  if (k.columns == 1) return solve_each(Int<1>{});
  if (k.columns == Size) return solve_each(Int<Size>{});
  solve_each(k.columns);
}

}  // namespace

void run(const Solve& k) {
  constexpr double ns_per_update = 0.5, ns_per_system = 10;
  const auto n = static_cast<double>(k.n);
  const double updates = n * n * (n / 3 + static_cast<double>(k.columns));
  parallel_for(k.batch, ns_per_system + ns_per_update * updates, [&](int64_t begin, int64_t end) {
    with_float(k.dtype, [&]<class T>(T) {
      with_count<largest_unrolled + 1>(
          k.n, [&]<int Size>(Int<Size>) { solve_systems<T, Size>(k, begin, end); });
    });
  });
}

}  // namespace pullback::cpu
