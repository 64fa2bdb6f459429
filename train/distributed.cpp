#include "pullback/distributed.h"

#include <cstdlib>
#include <cstring>

#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback::distributed {
namespace {

enum Action : int64_t { broadcasting, averaging, leaving };
constexpr const char* action_names[] = {"broadcast_parameters", "average_gradients"};

/// What a process is about to do.
struct Intent {
  int64_t action, parameters = 0, elements = 0;
  uint64_t layout = 0;  // a hash of the shapes and dtypes
  bool operator==(const Intent&) const = default;
};

/// Sums in pieces, since MPI counts elements in an int.
void all_reduce(const Group& group, void* data, int64_t count, DType dtype) {
  constexpr int64_t piece = 1 << 27;
  for (int64_t first = 0; first < count; first += piece) {
    group.all_reduce(static_cast<char*>(data) + first * item_size(dtype),
                     static_cast<int>(std::min(piece, count - first)), dtype);
  }
}

/// Everyone's intent. Every call begins with this message, whose length is always the same, so
/// processes that disagree find out instead of waiting for each other.
std::vector<Intent> exchange(const Group& group, const Intent& own) {
  if (group.rank < 0 || group.rank >= group.size || !group.all_reduce) {
    throw ValueError("a group needs an all_reduce, and a rank from 0 to its size - 1.");
  }
  std::vector<Intent> all(group.size);
  all[group.rank] = own;
  all_reduce(group, all.data(), group.size * int64_t{sizeof(Intent) / 8}, DType::int64);
  return all;
}

void agree(const Group& group, Action action, const std::vector<Parameter>& parameters) {
  Intent own{action, std::ssize(parameters)};
  for (const Parameter& parameter : parameters) {
    const Tensor value = parameter.value();
    own.elements += value.size();
    for (const char letter : text(value.dtype(), value.shape())) {
      own.layout = (own.layout ^ letter) * 0x100000001b3U;  // FNV-1a's step
    }
  }
  const std::vector<Intent> all = exchange(group, own);
  for (int rank = 0; rank < group.size; ++rank) {
    const Intent& other = all[rank];
    if (other.action == leaving) {
      throw RuntimeError("rank ", rank,
                         " has ended. Every rank must take the same number of steps.");
    }
    if (other.action != action) {
      throw RuntimeError("rank ", rank, " called ", action_names[other.action == averaging],
                         " instead. Every rank must make the same calls in the same order.");
    }
    if (other != own) {
      throw ValueError("the parameters differ in number, shape or dtype: rank ", group.rank,
                       " has ", own.parameters, " with ", own.elements, " elements, and rank ",
                       rank, " has ", other.parameters, " with ", other.elements,
                       ". Build the same model on every rank.");
    }
  }
}

/// The buffer holds the gradients, and then for each the number of processes that have it.
void average_in(DType dtype, const std::vector<Parameter>& parameters, const Group& group) {
  const Device device = parameters[0].value().device();
  std::vector<Tensor> pieces;
  std::vector<float> present;
  for (const Parameter& parameter : parameters) {
    const Tensor gradient = parameter.grad();
    const Tensor given = gradient ? gradient.detach() : zeros_like(parameter.value());
    pieces.push_back(reshape(to(astype(given, dtype), device), {given.size()}));
    present.push_back(gradient ? 1 : 0);
  }
  const int64_t count = std::ssize(parameters);
  pieces.push_back(astype(tensor(present, {count}, device), dtype));

  Array flat = concat(pieces).array().to(Device());  // new, so that it may be written
  all_reduce(group, flat.mutable_data(), flat.size(), dtype);
  present = slice(Tensor(flat), 0, -count).to_vector<float>();
  const Tensor means = to(Tensor(flat), device) / group.size;

  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor value = parameters[i].value();
    const Tensor mean = reshape(slice(means, 0, first, first + value.size()), value.shape());
    if (present[i] > 0) parameters[i].set_grad(to(astype(mean, value.dtype()), value.device()));
    first += value.size();
  }
}

/// Where launchers put a process's rank: those of Open MPI, of MPICH and Intel MPI (with and
/// without -pmi-port), of MVAPICH and of Cray.
constexpr const char* rank_variables[] = {"PMIX_RANK",   "OMPI_COMM_WORLD_RANK", "PMI_RANK",
                                          "PMI_ID",      "MV2_COMM_WORLD_RANK",  "MPIRUN_RANK",
                                          "PALS_RANKID", "ALPS_APP_PE"};
constexpr const char* size_variables[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                          "MV2_COMM_WORLD_SIZE"};

}  // namespace

bool has_launcher() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  return std::any_of(std::begin(rank_variables), std::end(rank_variables), is_set);
}

void check_world_size(int size) {
  const auto check = [&](const char* name, int if_alone) {
    const char* value = std::getenv(name);
    if (size > 1 || value == nullptr || std::strtol(value, nullptr, 10) <= if_alone) return;
    throw RuntimeError("distributed: ", name, " is ", value, ", but MPI sees only this process. ",
                       "Start the program with the launcher of the MPI library that it uses.");
  };
  for (const char* name : rank_variables) check(name, 0);
  for (const char* name : size_variables) check(name, 1);
}

void broadcast_parameters(const std::vector<Parameter>& parameters, const Group& group) {
  const Call call(action_names[broadcasting]);
  if (group.size == 1) return;
  agree(group, broadcasting, parameters);

  // Rank 0's bytes plus zeros, added as integers: that keeps every bit, of -0 and NaN too.
  std::vector<int64_t> starts{0};
  for (const Parameter& parameter : parameters) {
    starts.push_back(starts.back() + (parameter.value().array().bytes() + 7) / 8);
  }
  std::vector<int64_t> words(starts.back());
  for (size_t i = 0; group.rank == 0 && i < parameters.size(); ++i) {
    const Array value = parameters[i].value().array().to(Device());
    if (value.size() > 0) std::memcpy(words.data() + starts[i], value.data(), value.bytes());
  }
  all_reduce(group, words.data(), std::ssize(words), DType::int64);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor old = parameters[i].value();
    parameters[i].assign(
        Tensor(Array::from_host(words.data() + starts[i], old.shape(), old.dtype(), old.device())));
  }
}

void average_gradients(const std::vector<Parameter>& parameters, const Group& group) {
  const Call call(action_names[averaging]);
  if (group.size == 1) return;
  agree(group, averaging, parameters);

  for (const DType dtype : {DType::float32, DType::float64}) {
    std::vector<Parameter> alike;
    for (const Parameter& parameter : parameters) {
      if (widened(parameter.value().dtype()) == dtype) alike.push_back(parameter);
    }
    if (!alike.empty()) average_in(dtype, alike, group);
  }
}

bool leave(const Group& group) {
  if (group.size == 1) return true;
  const std::vector<Intent> all = exchange(group, {leaving});
  return std::count(all.begin(), all.end(), Intent{leaving}) == group.size;
}

}  // namespace pullback::distributed
