// The list of kernels: all that a back end computes, each as a plain struct of pointers and sizes.
//
// Ops check every argument first. A kernel is launched only if its result and all its operands have
// elements, and it writes the whole result. Arrays are dense and row-major, in device memory, and
// aligned only to their element. Unless a kernel says otherwise, `dtype` is float32 or float64.
//
// Only the tables of kernels include this file. Ops and kernels include their own family's header,
// so that a change to one family recompiles no other.
#pragma once

#include "core/backend.h"
#include "core/kernels/conv.h"
#include "core/kernels/correlation.h"
#include "core/kernels/elementwise.h"
#include "core/kernels/grids.h"
#include "core/kernels/indexing.h"
#include "core/kernels/linalg.h"
#include "core/kernels/lookup.h"
#include "core/kernels/lrn.h"
#include "core/kernels/matmul.h"
#include "core/kernels/movement.h"
#include "core/kernels/normalization.h"
#include "core/kernels/optimizers.h"
#include "core/kernels/point_cloud.h"
#include "core/kernels/pooling.h"
#include "core/kernels/reduce.h"
#include "core/kernels/resize.h"
#include "core/kernels/sampling.h"
#include "core/kernels/softmax.h"
#include "core/kernels/vector_norm.h"

#define PULLBACK_KERNELS(X)         \
  PULLBACK_CONV_KERNELS(X)          \
  PULLBACK_CORRELATION_KERNELS(X)   \
  PULLBACK_ELEMENTWISE_KERNELS(X)   \
  PULLBACK_GRIDS_KERNELS(X)         \
  PULLBACK_INDEXING_KERNELS(X)      \
  PULLBACK_LINALG_KERNELS(X)        \
  PULLBACK_LOOKUP_KERNELS(X)        \
  PULLBACK_LRN_KERNELS(X)           \
  PULLBACK_MATMUL_KERNELS(X)        \
  PULLBACK_MOVEMENT_KERNELS(X)      \
  PULLBACK_NORMALIZATION_KERNELS(X) \
  PULLBACK_OPTIMIZERS_KERNELS(X)    \
  PULLBACK_POINT_CLOUD_KERNELS(X)   \
  PULLBACK_POOLING_KERNELS(X)       \
  PULLBACK_REDUCE_KERNELS(X)        \
  PULLBACK_RESIZE_KERNELS(X)        \
  PULLBACK_SAMPLING_KERNELS(X)      \
  PULLBACK_SOFTMAX_KERNELS(X)       \
  PULLBACK_VECTOR_NORM_KERNELS(X)

namespace pullback {

/// A back end's function for each kernel.
struct KernelTable {
#define PULLBACK_SLOT(Kernel) void (*run_##Kernel)(const kernel::Kernel&);
  PULLBACK_KERNELS(PULLBACK_SLOT)
#undef PULLBACK_SLOT
};

}  // namespace pullback
