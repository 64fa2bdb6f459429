// The norms and their gradients. The input is reduced once, to a state for each plane. Those states
// are reduced by group and by channel, and then a second pass over the input writes the result.
#include <utility>

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/normalization.h"

namespace pullback::cuda {
namespace {

/// The arguments that every step needs. Planes are numbered through [batch, groups, channels].
template <class T>
struct NormPlan {
  NormPlan(const NormArrays& k, NormTerms<T>* terms)
      : k(k), planes(k.view.batch, k.view.groups, k.view.channels), terms(terms) {}

  __device__ int64_t group_of(int64_t plane) const {
    const auto [n, group, channel] = planes.unravel(plane).at;
    return k.view.across_batch ? group : n * k.view.groups + group;
  }
  __device__ int64_t channel_of(int64_t plane) const {
    const auto [n, group, channel] = planes.unravel(plane).at;
    return group * k.view.channels + channel;
  }
  __device__ T weight(int64_t channel) const {
    return k.weight != nullptr ? as<T>(k.weight)[channel] : 1;
  }
  __device__ T first_element(int64_t group) const {
    return as<T>(k.x)[group * k.view.channels * k.view.plane];
  }

  NormArrays k;
  IndexSpace<3> planes;
  NormTerms<T>* terms;  // one for each group
};

/// The planes, seen so that the middle axis runs through one channel's, or through one group's.
AxisView by_channel(const NormView& view) { return {1, view.batch, view.weights()}; }
AxisView by_group(const NormView& view) {
  return view.across_batch ? by_channel(view) : AxisView{view.statistics(), view.channels, 1};
}

/// The count, mean and variance of some elements, which merge without cancellation (the method of
/// Chan, Golub and LeVeque). The mean is measured from the group's first element, since far from
/// zero T could not hold enough of its digits.
template <class T>
struct Moments {
  T count, mean, variance;

  /// Of the first `Size` elements from `at` on, or of the `left` that the plane still has.
  template <int Size>
  __device__ static Moments of(const NormPlan<T>& plan, const T*, int64_t plane, int64_t at,
                               int64_t left) {
    const auto x = Pack<T, Size>::load(as<T>(plan.k.x) + at, left);
    const T first = plan.first_element(plan.group_of(plane));
    Moments moments{static_cast<T>(static_cast<int>(smaller(left, Size))), 0, 0};
    const T share = 1 / moments.count;
#pragma unroll
    for (int i = 0; i < Size; ++i) moments.mean += i < left ? (x.at[i] - first) * share : 0;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const T gap = x.at[i] - first - moments.mean;
      moments.variance += i < left ? gap * share * gap : 0;
    }
    return moments;
  }
  __device__ Moments operator+(const Moments& b) const {
    if (b.count == 0) return *this;
    const T share = b.count / (count + b.count), gap = b.mean - mean;
    return {count + b.count, mean + share * gap,
            variance + share * (b.variance - variance + (1 - share) * gap * gap)};
  }
};

/// The sums of g and of g * z.
template <class T>
struct CotangentSums {
  T g, gz;

  template <int Size>
  __device__ static CotangentSums of(const NormPlan<T>& plan, const T* cotangent, int64_t plane,
                                     int64_t at, int64_t left) {
    const auto x = Pack<T, Size>::load(as<T>(plan.k.x) + at, left);
    const auto g = Pack<T, Size>::load(cotangent + at, left);
    const NormTerms<T> terms = plan.terms[plan.group_of(plane)];
    CotangentSums sums{};
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if (i < left) sums = sums + CotangentSums{g.at[i], g.at[i] * terms.z(x.at[i])};
    }
    return sums;
  }
  __device__ CotangentSums operator+(const CotangentSums& b) const { return {g + b.g, gz + b.gz}; }
};

/// Reduces each plane, pack by pack, to a `State`. The reducers that derive from it go on from
/// those.
template <class T, class S>
struct OverPlanes {
  using State = S;
  NormPlan<T> plan;
  const T* g;
  State* states;  // null if planes are single elements, which need no reducing

  __device__ State identity() const { return {}; }
  __device__ State operator()(const State& a, const State& b) const { return a + b; }
  __device__ State load(int64_t plane, int64_t pack, int64_t) const {
    const int64_t length = plan.k.view.plane, first = pack * pack_size<T>;
    return State::template of<pack_size<T>>(plan, g, plane, plane * length + first, length - first);
  }
  __device__ void store(int64_t plane, const State& state) const { states[plane] = state; }
  __device__ State state_of(int64_t plane) const {
    return states != nullptr ? states[plane] : State::template of<1>(plan, g, plane, plane, 1);
  }
};

/// Reduces the planes, and calls `next` with the reducer that did so.
template <class State, class T, class Next>
void with_plane_states(const NormPlan<T>& plan, const T* g, const Next& next) {
  if (plan.k.view.plane == 1) return next(OverPlanes<T, State>{plan, g, nullptr});
  Scratch<State> states(plan.planes.size);
  const OverPlanes<T, State> planes{plan, g, states.data()};
  reduce(planes, {plan.planes.size, ceil_div(plan.k.view.plane, pack_size<T>), 1}, pack_size<T>);
  next(planes);
}

template <class T>
struct GroupMoments : OverPlanes<T, Moments<T>> {
  AxisView axis;

  __device__ Moments<T> load(int64_t o, int64_t j, int64_t i) const {
    return this->state_of((o * axis.length + j) * axis.inner + i);
  }
  __device__ void store(int64_t group, const Moments<T>& moments) const {
    const NormArrays& k = this->plan.k;
    k.mean[group] = double{this->plan.first_element(group)} + moments.mean;
    // A variance that has overflowed would pass for a group of equal elements.
    k.variance[group] = op::isfinite{}(moments.variance) ? moments.variance : static_cast<T>(NAN);
  }
};

/// Sums by channel give the weight's and the bias's gradients. Weighted sums by group give the
/// means in `NormTerms`. Across the batch a group is a channel, so the first kind gives both.
template <class T>
struct GradientSums : OverPlanes<T, CotangentSums<T>> {
  AxisView axis;
  bool is_by_channel;
  T *weight_grad, *bias_grad;

  __device__ CotangentSums<T> load(int64_t o, int64_t j, int64_t i) const {
    const int64_t plane = (o * axis.length + j) * axis.inner + i;
    const CotangentSums<T> sums = this->state_of(plane);
    const T weight = is_by_channel ? 1 : this->plan.weight(this->plan.channel_of(plane));
    return {sums.g * weight, sums.gz * weight};
  }
  __device__ void store(int64_t index, const CotangentSums<T>& sums) const {
    const NormPlan<T>& plan = this->plan;
    if (weight_grad != nullptr) {
      weight_grad[index] = sums.gz;
      bias_grad[index] = sums.g;
    }
    if (is_by_channel && !plan.k.view.across_batch) return;
    const T weight = is_by_channel ? plan.weight(index) : 1;
    const auto count = static_cast<T>(plan.k.view.count());
    plan.terms[index].mean_u = sums.g * weight / count;
    plan.terms[index].mean_uz = sums.gz * weight / count;
  }
};

template <class T>
__global__ void start_terms(NormPlan<T> plan) {
  for (const int64_t group : grid_stride(plan.k.view.statistics())) {
    const double scale = 1 / std::sqrt(plan.k.variance[group] + plan.k.eps);
    plan.terms[group] = NormTerms<T>::of(plan.k.mean[group], scale);
  }
}

/// What the elements of one plane share.
template <class T>
struct PlaneTerms {
  __device__ PlaneTerms(const NormPlan<T>& plan, const T* bias, int64_t plane)
      : terms(plan.terms[plan.group_of(plane)]) {
    const int64_t channel = plan.channel_of(plane);
    weight = plan.weight(channel);
    shift = bias != nullptr ? bias[channel] : 0;
  }

  NormTerms<T> terms;
  T weight, shift;
};

/// Writes the input's gradient if there is a cotangent g, and otherwise the norm.
template <class T>
__global__ void write_norm(NormPlan<T> plan, IndexSpace<2> elements, const T* g, const T* bias,
                           T* out) {
  for (const int64_t first : pack_stride<T>(elements.size)) {
    const int64_t count = elements.size - first;
    const Pack<T> x = Pack<T>::load(as<T>(plan.k.x) + first, count);
    Pack<T> result = g != nullptr ? Pack<T>::load(g + first, count) : Pack<T>{};
    auto [plane, place] = elements.unravel(first).at;
    PlaneTerms<T> own(plan, bias, plane);
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i, ++place) {
      if (place == plan.k.view.plane && i < count) {  // The pack runs on into the next plane.
        own = PlaneTerms<T>(plan, bias, ++plane);
        place = 0;
      }
      const T z = own.terms.z(x.at[i]), u = result.at[i] * own.weight;
      const T x_grad = plan.k.fixed_statistics ? u * own.terms.scale : own.terms.x_grad(u, z);
      result.at[i] = g != nullptr ? x_grad : z * own.weight + own.shift;
    }
    result.store(out + first, count);
  }
}

template <class T>
void write_result(const NormPlan<T>& plan, const T* g, const T* bias, void* out) {
  const IndexSpace<2> elements(plan.planes.size, plan.k.view.plane);
  launch_kernel(write_norm<T>, grid_for_packs<T>(elements.size), plan, elements, g, bias,
                as<T>(out));
}

template <class T>
void find_statistics(NormArrays k) {
  // Weights play no part here, so a group's channels can be one long plane.
  k.view.plane *= std::exchange(k.view.channels, 1);
  with_plane_states<Moments<T>, T>(NormPlan<T>(k, nullptr), nullptr, [&](const auto& planes) {
    reduce(GroupMoments<T>{planes, by_group(k.view)}, by_group(k.view));
  });
}

template <class T>
void normalize(const Norm& k) {
  Scratch<NormTerms<T>> terms(k.view.statistics());
  const NormPlan<T> plan(k, terms.data());
  if (!k.fixed_statistics) find_statistics<T>(k);
  launch_kernel(start_terms<T>, grid_for(k.view.statistics()), plan);
  write_result<T>(plan, nullptr, as<T>(k.bias), k.out);
}

template <class T>
void differentiate(const NormGrad& k) {
  Scratch<NormTerms<T>> terms(k.view.statistics());
  const NormPlan<T> plan(k, terms.data());
  launch_kernel(start_terms<T>, grid_for(k.view.statistics()), plan);
  if (!k.fixed_statistics || k.weight_grad != nullptr) {
    with_plane_states<CotangentSums<T>>(plan, as<T>(k.g), [&](const auto& planes) {
      const AxisView channels = by_channel(k.view), groups = by_group(k.view);
      if (k.weight_grad != nullptr || k.view.across_batch) {
        reduce(GradientSums<T>{planes, channels, true, as<T>(k.weight_grad), as<T>(k.bias_grad)},
               channels);
      }
      if (k.x_grad != nullptr && !k.view.across_batch) {
        reduce(GradientSums<T>{planes, groups, false, nullptr, nullptr}, groups);
      }
    });
  }
  if (k.x_grad != nullptr) write_result<T>(plan, as<T>(k.g), nullptr, k.x_grad);
}

}  // namespace

void run(const Norm& k) {
  with_float(k.dtype, [&]<class T>(T) { normalize<T>(k); });
}

void run(const NormGrad& k) {
  with_float(k.dtype, [&]<class T>(T) { differentiate<T>(k); });
}

}  // namespace pullback::cuda
