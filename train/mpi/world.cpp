// The only code that calls MPI.
#include <mpi.h>

#include <cstdio>
#include <cstdlib>

#include "pullback/distributed.h"

namespace pullback::distributed {
namespace {

/// MPI runs this as the first step of MPI_Finalize, whoever calls that.
int before_finalize(MPI_Comm, int, void* group, void*) {
  const Group& own = *static_cast<Group*>(group);
  if (leave(own)) return MPI_SUCCESS;
  std::fprintf(stderr, "pullback: rank %d has ended while others are still training.\n", own.rank);
  return MPI_Abort(MPI_COMM_WORLD, 1);
}

/// MPI_Finalize waits for every process, so one that has failed must not call it.
void finish(int status, void*) {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) return;
  std::fflush(nullptr);
  status == 0 ? MPI_Finalize() : MPI_Abort(MPI_COMM_WORLD, status);
}

void finish_at_exit() {
#ifdef __GLIBC__
  on_exit(finish, nullptr);
#else
  // Only glibc tells a handler the exit status. Without it, a process that has failed is found out
  // by `before_finalize`, when the others next communicate.
  std::atexit([] { finish(0, nullptr); });
#endif
}

Group* join() {
  auto* group = new Group;  // never freed: it is used after static objects are destroyed
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    // Without a launcher MPI would start a daemon and open ports, only to serve one process.
    if (!has_launcher()) return group;
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    finish_at_exit();
  }

  MPI_Comm ours = MPI_COMM_NULL;  // a copy, so that our messages never meet the program's own
  MPI_Comm_dup(MPI_COMM_WORLD, &ours);
  MPI_Comm_set_errhandler(ours, MPI_ERRORS_ARE_FATAL);
  MPI_Comm_rank(ours, &group->rank);
  MPI_Comm_size(ours, &group->size);
  check_world_size(group->size);
  group->all_reduce = [ours](void* data, int count, DType dtype) {
    MPI_Datatype type = dtype == DType::float32   ? MPI_FLOAT
                        : dtype == DType::float64 ? MPI_DOUBLE
                                                  : MPI_INT64_T;
    MPI_Allreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, ours);
  };

  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, group);
  return group;
}

}  // namespace

const Group& world() {
  static const Group* const group = join();
  return *group;
}

}  // namespace pullback::distributed
