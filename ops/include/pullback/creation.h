// New tensors.
#pragma once

#include <optional>

#include "pullback/tape.h"

namespace pullback {

Tensor zeros(const Shape& shape, DType dtype = DType::float32, Device device = {});
Tensor ones(const Shape& shape, DType dtype = DType::float32, Device device = {});
/// Without a dtype, that of the value: bool, int64 or float32.
Tensor full(const Shape& shape, Scalar value, std::optional<DType> dtype = {}, Device device = {});
Tensor zeros_like(const Tensor& x, std::optional<DType> dtype = {},
                  std::optional<Device> device = {});
Tensor ones_like(const Tensor& x, std::optional<DType> dtype = {},
                 std::optional<Device> device = {});

/// x in that dtype and on that device, with its tape. Unless one of them differs, it is x itself.
Tensor asarray(const Tensor& x, std::optional<DType> dtype = {}, std::optional<Device> device = {});

/// start, start + step, ... short of stop. Without a dtype, int64 if all three are integers and
/// float32 if not.
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, std::optional<DType> dtype = {},
              Device device = {});
inline Tensor arange(Scalar stop) { return arange(0, stop); }

/// `num` evenly spaced numbers from start, the last of which is stop if `endpoint`.
Tensor linspace(double start, double stop, int64_t num, DType dtype = DType::float32,
                Device device = {}, bool endpoint = true);

/// Ones on diagonal `k`, which is above the main one if positive. Square without `columns`.
Tensor eye(int64_t rows, std::optional<int64_t> columns = {}, int64_t k = 0,
           DType dtype = DType::float32, Device device = {});

/// `ij` gives vector i axis i; `xy` swaps the first two axes.
enum class Indexing { xy, ij };
/// Each vector, repeated along the axes of all the others.
std::vector<Tensor> meshgrid(Tensors vectors, Indexing indexing = Indexing::xy);

}  // namespace pullback
