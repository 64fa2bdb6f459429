// Data-parallel training: each process holds the whole model and a part of each batch.
//
// All processes must make the same calls in the same order, with parameters of the same shapes and
// dtypes. If they do not, or one has left, every process gets an error and none waits.
#pragma once

#include <functional>

#include "pullback/tensor.h"

namespace pullback::distributed {

/// Processes that train together.
struct Group {
  int rank = 0, size = 1;
  /// Replaces `count` int64, float32 or float64 elements in host memory by their sums over all
  /// processes. It is the only communication that is needed.
  std::function<void(void* data, int count, DType dtype)> all_reduce;
};

/// Whether the environment shows that a launcher such as mpirun started this process.
bool has_launcher();
/// Throws if the launcher started several processes and yet MPI's world has one, as happens when
/// the launcher belongs to another MPI library. Each process would then train alone.
void check_world_size(int size);

/// The processes that mpirun started or, without a launcher, this one alone. It starts MPI unless
/// the program has, and then also ends it at exit, aborting the job if the status is not 0.
/// Only this function needs the component pullback::mpi.
const Group& world();

/// Gives every process the values that rank 0 has, bit for bit. The list may hold buffers too.
void broadcast_parameters(const std::vector<Parameter>& parameters, const Group& group = world());

/// Replaces each gradient by its mean over the processes. One that is missing counts as zeros, and
/// stays missing only if no process has it. Half gradients are added in float32. Buffers and
/// frozen parameters are left as they are, and all processes must freeze the same ones.
void average_gradients(const std::vector<Parameter>& parameters, const Group& group = world());

/// Tells the others that this process is done, and returns whether they all are. For the group of
/// `world`, ending MPI does this.
bool leave(const Group& group);

}  // namespace pullback::distributed
