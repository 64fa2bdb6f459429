// The norms and their gradients. The input is reduced once, to a state for each plane. Those states
// are reduced by group and by channel, and then a second pass over the input writes the result.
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

  __device__ static Moments of(const NormPlan<T>& plan, const T*, int64_t plane, int64_t at) {
    return {1, as<T>(plan.k.x)[at] - plan.first_element(plan.group_of(plane)), 0};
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

  __device__ static CotangentSums of(const NormPlan<T>& plan, const T* g, int64_t plane,
                                     int64_t at) {
    return {g[at], g[at] * plan.terms[plan.group_of(plane)].z(as<T>(plan.k.x)[at])};
  }
  __device__ CotangentSums operator+(const CotangentSums& b) const { return {g + b.g, gz + b.gz}; }
};

/// Reduces each plane to a `State`. The reducers that derive from it go on from those.
template <class T, class S>
struct OverPlanes {
  using State = S;
  NormPlan<T> plan;
  const T* g;
  State* states;  // null if planes are single elements, which need no reducing

  __device__ State identity() const { return {}; }
  __device__ State operator()(const State& a, const State& b) const { return a + b; }
  __device__ State load(int64_t plane, int64_t j, int64_t) const {
    return State::of(plan, g, plane, plane * plan.k.view.plane + j);
  }
  __device__ void store(int64_t plane, const State& state) const { states[plane] = state; }
  __device__ State state_of(int64_t plane) const {
    return states != nullptr ? states[plane] : State::of(plan, g, plane, plane);
  }
};

/// Reduces the planes, and calls `next` with the reducer that did so.
template <class State, class T, class Next>
void with_plane_states(const NormPlan<T>& plan, const T* g, const Next& next) {
  if (plan.k.view.plane == 1) return next(OverPlanes<T, State>{plan, g, nullptr});
  Scratch<State> states(plan.planes.size);
  const OverPlanes<T, State> planes{plan, g, states.data()};
  reduce(planes, {plan.planes.size, plan.k.view.plane, 1});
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

/// Adjacent elements of one plane, which are read or written in one access.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Pack {
  T at[Count];
};

/// Writes the input's gradient if there is a cotangent g, and otherwise the norm.
template <class T, int Count>
__global__ void write_packs(NormPlan<T> plan, IndexSpace<2> packs, const T* g, const T* bias,
                            void* out) {
  using Elements = Pack<T, Count>;
  for (const int64_t item : grid_stride(packs.size)) {
    const int64_t plane = packs.unravel(item).at[0], channel = plan.channel_of(plane);
    const NormTerms<T> terms = plan.terms[plan.group_of(plane)];
    const T weight = plan.weight(channel), shift = bias != nullptr ? bias[channel] : 0;
    const Elements x = as<Elements>(plan.k.x)[item];
    Elements result = g != nullptr ? as<Elements>(g)[item] : Elements{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const T z = terms.z(x.at[i]), u = result.at[i] * weight;
      const T x_grad = plan.k.fixed_statistics ? u * terms.scale : terms.x_grad(u, z);
      result.at[i] = g != nullptr ? x_grad : z * weight + shift;
    }
    as<Elements>(out)[item] = result;
  }
}

template <class T>
void write_result(const NormPlan<T>& plan, const T* g, const T* bias, void* out) {
  constexpr int access_bytes = 16, count = access_bytes / sizeof(T);
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % access_bytes == 0;
  };
  const int64_t plane = plan.k.view.plane;
  const bool is_packed =
      plane % count == 0 && is_aligned(plan.k.x) && is_aligned(g) && is_aligned(out);
  const IndexSpace<2> packs(plan.planes.size, is_packed ? plane / count : plane);
  launch_kernel(is_packed ? write_packs<T, count> : write_packs<T, 1>, grid_for(packs.size), plan,
                packs, g, bias, out);
}

template <class T>
void normalize(const Norm& k) {
  Scratch<NormTerms<T>> terms(k.view.statistics());
  const NormPlan<T> plan(k, terms.data());
  if (!k.fixed_statistics) {
    with_plane_states<Moments<T>, T>(plan, nullptr, [&](const auto& planes) {
      reduce(GroupMoments<T>{planes, by_group(k.view)}, by_group(k.view));
    });
  }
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
