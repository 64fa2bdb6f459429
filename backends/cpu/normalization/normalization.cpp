// The norms and their gradients, one group at a time, so that the second pass finds it in cache.
// Threads take whole groups if there are enough of them, and otherwise share each one.
#include "backends/cpu/normalization/by_columns.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {

namespace {

using Sums = NormSums<double>;

/// A group is `runs` runs of `length` adjacent elements. Each run is a plane and has one weight,
/// unless planes are single elements, as in layer norm. The whole group is then one run, which is
/// `per_element`.
template <class T, class Kernel>
class Groups {
 public:
  explicit Groups(const Kernel& k)
      : steps_(k),
        view_(k.view),
        per_element_(view_.plane == 1),
        length_(per_element_ ? view_.channels : view_.plane),
        runs_(view_.count() / length_),
        stride_(view_.across_batch ? view_.groups * length_ : length_),
        is_run_shared_(length_ >= min_shared_run),
        ns_per_run_(is_run_shared_ ? 0 : ns_per_normalized_element * static_cast<double>(length_)) {
  }

  /// Does all the work for one group. Unless they are null, it adds its part of the gradients of
  /// the weight and the bias to `weight_grad` and `bias_grad`.
  [[gnu::noinline]] void compute(int64_t index, T* weight_grad, T* bias_grad) const {
    const int64_t channel = view_.groups == 1 ? 0 : index % view_.groups * view_.channels;
    const Group group{index, index * view_.channels * view_.plane, channel, weight_grad, bias_grad};
    steps_.start(index, group.first);
    Sums sums{};
    for (int round = 0; round < steps_.rounds; ++round) {
      sums = per_element_ ? sum_run(group, 0) : sum_planes(group);
      steps_.finish(index, sums);
    }
    const NormTerms<T> t = steps_.terms(index, sums);
    const NormTerms<Vec<T>> terms{broadcast(t.centre), broadcast(t.scale), broadcast(t.correction),
                                  broadcast(t.mean_u), broadcast(t.mean_uz)};
    per_element_ ? write_elements(group, terms) : write_planes(group, terms);
  }

 private:
  /// Threads share each run from this length on, and below it they take whole runs.
  static constexpr auto min_shared_run =
      static_cast<int64_t>(serial_nanoseconds / ns_per_normalized_element);

  struct Group {
    int64_t index, first, channel;  // the last two are those of its first element
    T *weight_grad, *bias_grad;
  };

  PULLBACK_INLINE Sums sum_run(const Group& group, int64_t run) const {
    const double origin = steps_.mean[group.index];
    const T* weights = per_element_ && steps_.weight ? steps_.weight + group.channel : nullptr;
    const auto part = [ =, this ](int64_t from, int64_t to) __attribute__((always_inline)) {
      const int64_t first = group.first + run * stride_ + from;
      NormSums<Wide<T>> sums{};
      each_vector<T>(
          to - from, [&](int64_t i, auto size) __attribute__((always_inline)) {
            sums = sums + steps_.summands(first + i, size, Wide<T>::all(origin),
                                          static_cast<T>(origin),
                                          weights != nullptr ? weights + from + i : nullptr);
          });
      return Sums{sums.u.sum(), sums.ud.sum()};
    };
    return is_run_shared_ ? parallel_reduce(length_, ns_per_normalized_element, part)
                          : part(0, length_);
  }

  Sums sum_planes(const Group& group) const {
    const double scale = group.weight_grad != nullptr ? steps_.scale(group.index) : 0;
    const auto weighted = [&](const Sums& sums, int64_t channel) {
      if (!steps_.is_gradient) return sums;
      if (group.weight_grad != nullptr) {
        group.weight_grad[channel] += static_cast<T>(sums.ud * scale);
        group.bias_grad[channel] += static_cast<T>(sums.u);
      }
      return Sums{sums.u * steps_.weight_of(channel), sums.ud * steps_.weight_of(channel)};
    };
    const Sums total = parallel_reduce(runs_, ns_per_run_, [&](int64_t from, int64_t to) {
      Sums part{};
      for (int64_t run = from; run < to; ++run) {
        const Sums sums = sum_run(group, run);
        part = part + (view_.across_batch ? sums : weighted(sums, group.channel + run));
      }
      return part;
    });
    return view_.across_batch ? weighted(total, group.channel) : total;
  }

  /// Calls `body(steps, i, size)` for each vector of a run. Stores cannot alias that copy of the
  /// steps, so it stays in registers.
  template <class Body>
  PULLBACK_INLINE void each_vector_of_run(const Body& body) const {
    const auto part = [&](int64_t from, int64_t to) __attribute__((always_inline)) {
      const NormSteps<T, Kernel> steps = steps_;
      const Body own = body;
      int64_t i = from;
      for (; i + lanes<T> <= to; i += lanes<T>) own(steps, i, lanes<T>);
      if (i < to) own(steps, i, to - i);
    };
    is_run_shared_ ? parallel_for(length_, ns_per_normalized_element, part) : part(0, length_);
  }

  PULLBACK_INLINE void write_planes(const Group& group, const NormTerms<Vec<T>>& terms) const {
    if (steps_.out == nullptr) return;
    parallel_for(runs_, ns_per_run_, [&](int64_t from, int64_t to) {
      for (int64_t run = from; run < to; ++run) {
        const int64_t first = group.first + run * stride_;
        const int64_t channel = group.channel + (view_.across_batch ? 0 : run);
        const Vec<T> weight = broadcast(steps_.weight_of(channel));
        const Vec<T> bias = broadcast(steps_.bias_of(channel));
        each_vector_of_run([=](const auto& steps, int64_t i, int64_t size) __attribute__((
            always_inline)) { steps.write(first + i, size, terms, weight, bias); });
      }
    });
  }

  PULLBACK_INLINE void write_elements(const Group& group, const NormTerms<Vec<T>>& terms) const {
    each_vector_of_run([=](const auto& steps, int64_t i,
                           int64_t size) __attribute__((always_inline)) {
      const int64_t at = group.first + i, channel = group.channel + i;
      if (steps.is_gradient && group.weight_grad != nullptr) {
        const Vec<T> g = load(steps.g + at, size), z = terms.z(load(steps.x + at, size));
        store(group.weight_grad + channel, load(group.weight_grad + channel, size) + g * z, size);
        store(group.bias_grad + channel, load(group.bias_grad + channel, size) + g, size);
      }
      if (steps.out == nullptr) return;
      steps.write(at, size, terms,
                  steps.weight != nullptr ? load(steps.weight + channel, size) : broadcast<T>(1),
                  steps.bias != nullptr ? load(steps.bias + channel, size) : Vec<T>{});
    });
  }

  NormSteps<T, Kernel> steps_;
  NormView view_;
  bool per_element_;
  int64_t length_, runs_, stride_;
  bool is_run_shared_;
  double ns_per_run_;  // or 0, which keeps the loop over shared runs on one thread
};

double ns_per_group(const NormView& view) {
  constexpr double ns_for_terms = 20;
  return ns_for_terms + 2 * ns_per_normalized_element * static_cast<double>(view.count());
}

/// Each block of samples adds up the gradients of the weight and the bias by itself. The sums over
/// the blocks follow.
template <class T>
void compute_in_blocks(const NormGrad& k) {
  // Few enough for float32 sums to stay accurate. The least keeps the blocks' sums much smaller
  // than the input, and between the two, there are enough blocks for the threads.
  constexpr int64_t min_samples = 4, max_samples = 64, target_blocks = 16;
  const NormView& view = k.view;
  const int64_t samples = view.statistics() / view.groups, weights = view.weights();
  const int64_t per_block =
      view.plane > 1 ? 1 : std::clamp(samples / target_blocks, min_samples, max_samples);
  const int64_t blocks = ceil_div(samples, per_block);
  const Scratch<T> weight_sums(blocks * weights), bias_sums(blocks * weights);

  const Groups<T, NormGrad> groups(k);
  const double ns = ns_per_group(view) * static_cast<double>(std::min(per_block, samples));
  parallel_batch(blocks * view.groups, ns, [&](int64_t i, int) {
    const int64_t block = i / view.groups, group = i % view.groups;
    parallel_zero(weight_sums + i * view.channels, view.channels);
    parallel_zero(bias_sums + i * view.channels, view.channels);
    for (int64_t n = block * per_block; n < std::min((block + 1) * per_block, samples); ++n) {
      groups.compute(n * view.groups + group, weight_sums + block * weights,
                     bias_sums + block * weights);
    }
  });
  launch(Device(), Sum{k.dtype, {1, blocks, weights}, weight_sums, k.weight_grad});
  launch(Device(), Sum{k.dtype, {1, blocks, weights}, bias_sums, k.bias_grad});
}

template <class Kernel>
void compute(const Kernel& k) {
  // Shorter planes would spend most of their time on their last vector and on adding up lanes.
  constexpr int64_t min_plane_by_groups = 32;
  with_float(k.dtype, [&]<class T>(T) {
    if (k.view.across_batch && k.view.plane < min_plane_by_groups)
      return normalize_by_columns<T>(k);
    if constexpr (std::is_same_v<Kernel, NormGrad>) {
      if (k.weight_grad != nullptr) return compute_in_blocks<T>(k);
    }
    const Groups<T, Kernel> groups(k);
    parallel_batch(k.view.statistics(), ns_per_group(k.view),
                   [&](int64_t group, int) { groups.compute(group, nullptr, nullptr); });
  });
}

}  // namespace

void run(const Norm& k) { compute(k); }
void run(const NormGrad& k) { compute(k); }

}  // namespace pullback::cpu
