// The kernels of batch, instance, group and layer normalisation.
#pragma once

#include "core/elements.h"
#include "core/kernels/views.h"

namespace pullback::kernel {

/// An array seen as [batch, groups, channels, plane], with a weight and a bias that are
/// [groups, channels]. A mean and a variance are taken over the last two axes, and so are
/// [batch, groups]. With `across_batch` they also span the batch, and `channels` is 1.
struct NormView {
  int64_t batch, groups, channels, plane;
  bool across_batch;

  /// How many means there are, how many elements each one covers, and how many weights there are.
  PULLBACK_INLINE int64_t statistics() const { return across_batch ? groups : batch * groups; }
  PULLBACK_INLINE int64_t count() const { return (across_batch ? batch : channels) * plane; }
  PULLBACK_INLINE int64_t weights() const { return groups * channels; }
};

/// What a norm and its gradient share.
struct NormArrays {
  DType dtype;
  NormView view;
  double eps;
  bool fixed_statistics;    // They are given, and do not depend on x. This needs `across_batch`.
  const void *x, *weight;   // a null weight is 1
  double *mean, *variance;  // `Norm` writes them unless they are fixed
};

/// out = z * weight + bias, where z = (x - mean) / sqrt(variance + eps). A null bias is 0.
struct Norm : NormArrays {
  const void* bias;
  void* out;
};

/// The gradients of `Norm` for the cotangent g. With u = g * weight and means over each group,
///
///   x_grad = (u - mean(u) - z * mean(u * z)) / sqrt(variance + eps)
///
/// where fixed statistics leave out both means. `weight_grad` sums g * z, and `bias_grad` sums g.
/// Any result may be null, but those two only together.
struct NormGrad : NormArrays {
  const void* g;
  void *x_grad, *weight_grad, *bias_grad;
};

/// The formulas above for one group, in the type T of the elements or in vectors of it.
template <class T>
struct NormTerms {
  /// `centre` is the mean rounded to T, and `correction` makes up for that rounding in z. Far from
  /// zero, it would otherwise be the largest error.
  T centre, scale, correction;
  T mean_u, mean_uz;

  /// The terms of z alone, where `scale` is 1 / sqrt(variance + eps).
  PULLBACK_INLINE static NormTerms of(double mean, double scale) {
    const auto centre = static_cast<T>(mean);
    return {centre, static_cast<T>(scale), static_cast<T>((centre - mean) * scale)};
  }
  PULLBACK_INLINE T z(T x) const { return (x - centre) * scale + correction; }
  PULLBACK_INLINE T x_grad(T u, T z) const { return (u - mean_u - z * mean_uz) * scale; }
};

#define PULLBACK_NORMALIZATION_KERNELS(X) X(Norm) X(NormGrad)

}  // namespace pullback::kernel
