// Batch norm of small planes, such as [N, C]. The array is taken as a matrix with a row for each
// sample, and vectors run along the rows, so that each lane belongs to another column.
#pragma once

#include "backends/cpu/normalization/steps.h"

namespace pullback::cpu {

/// Does all the work for the channels in `range`.
template <class T, class Kernel>
[[gnu::noinline]] void normalize_columns(const Kernel& k, Range range) {
  const NormSteps<T, Kernel> steps(k);
  const int64_t plane = k.view.plane, stride = k.view.groups * plane, first = range.begin * plane;
  const int64_t width = range.size() * plane, vectors = ceil_div(width, lanes<T>);
  const double ns_per_row = ns_per_normalized_element * static_cast<double>(vectors * lanes<T>);
  const auto each_column = [&](const auto& body) {
    for (int64_t channel = range.begin, column = 0; channel < range.end; ++channel) {
      for (int64_t i = 0; i < plane; ++i) body(channel, column++);
    }
  };
  const auto visit = [=](int64_t from, int64_t to, const auto& body) {
    for (int64_t row = first + from * stride; row < first + to * stride; row += stride) {
      each_vector<T>(width, [&](int64_t i, auto size) { body(row + i, size, i / lanes<T>); });
    }
  };

  using ColumnSums = std::vector<NormSums<Wide<T>>>;
  std::vector<Wide<T>> origins(vectors);
  const auto sum_rows = [&](int64_t from, int64_t to) {
    ColumnSums sums(vectors);
    visit(from, to,
          [steps, sum = sums.data(), origin = origins.data()](auto at, auto size, auto i) {
            sum[i] = sum[i] + steps.summands(at, size, origin[i], 0);
          });
    return sums;
  };
  const auto combine = [&](ColumnSums a, const ColumnSums& b) {
    for (int64_t i = 0; i < vectors; ++i) a[i] = a[i] + b[i];
    return a;
  };
  std::vector<NormSums<double>> totals(range.size());
  for (int64_t c = range.begin; c < range.end; ++c) steps.start(c, c * plane);
  for (int round = 0; round < steps.rounds; ++round) {
    each_column([&](int64_t c, int64_t j) { origins[j / lanes<T>].set(j % lanes<T>, k.mean[c]); });
    const ColumnSums sums = parallel_reduce(k.view.batch, ns_per_row, sum_rows, combine);
    totals.assign(range.size(), {});
    each_column([&](int64_t c, int64_t j) {
      totals[c - range.begin].u += sums[j / lanes<T>].u.lane(j % lanes<T>);
      totals[c - range.begin].ud += sums[j / lanes<T>].ud.lane(j % lanes<T>);
    });
    for (int64_t c = range.begin; c < range.end; ++c) steps.finish(c, totals[c - range.begin]);
  }

  struct Column {
    NormTerms<Vec<T>> terms;
    Vec<T> weights, biases;
  };
  std::vector<Column> columns(vectors);
  each_column([&](int64_t c, int64_t j) {
    const NormSums<double>& sums = totals[c - range.begin];
    if constexpr (steps.is_gradient) {
      if (k.weight_grad != nullptr) {
        as<T>(k.weight_grad)[c] = static_cast<T>(sums.ud * steps.scale(c));
        as<T>(k.bias_grad)[c] = static_cast<T>(sums.u);
      }
    }
    const T weight = steps.weight_of(c);
    const NormTerms<T> terms = steps.terms(c, {sums.u * weight, sums.ud * weight});
    Column& to = columns[j / lanes<T>];
    const int64_t lane = j % lanes<T>;
    to.terms.centre[lane] = terms.centre;
    to.terms.scale[lane] = terms.scale;
    to.terms.correction[lane] = terms.correction;
    to.terms.mean_u[lane] = terms.mean_u;
    to.terms.mean_uz[lane] = terms.mean_uz;
    to.weights[lane] = weight;
    to.biases[lane] = steps.bias_of(c);
  });
  if (steps.out == nullptr) return;
  parallel_for(k.view.batch, ns_per_row, [&](int64_t from, int64_t to) {
    visit(from, to, [steps, column = columns.data()](int64_t at, auto size, int64_t i) {
      steps.write(at, size, column[i].terms, column[i].weights, column[i].biases);
    });
  });
}

template <class T, class Kernel>
void normalize_by_columns(const Kernel& k) {
  // A strip's rows are long enough to stream from memory, and its sums stay in the L1 cache.
  constexpr int64_t strip_columns = 256;
  const NormView& view = k.view;
  const int64_t channels = std::min(view.groups, ceil_div(strip_columns, view.plane));
  const double ns = 2 * ns_per_normalized_element * static_cast<double>(channels * view.count());
  parallel_batch(ceil_div(view.groups, channels), ns, [&](int64_t i, int) {
    normalize_columns<T>(k, {i * channels, std::min((i + 1) * channels, view.groups)});
  });
}

}  // namespace pullback::cpu
