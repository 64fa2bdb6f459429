// Data-parallel training, built on one collective operation: a sum over all processes.
#include "pullback/distributed.h"

#include <cstdlib>
#include <cstring>

#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback::distributed {
namespace {

enum class Action : int64_t { broadcast, average, leave };

const char* function_name(Action action) {
  return action == Action::average ? "average_gradients" : "broadcast_parameters";
}

/// Describes the call that a process is about to make. It is sent as int64 words.
struct CallSignature {
  Action action;
  int64_t parameters = 0, elements = 0;
  uint64_t layout = 0;  // a hash of the shapes, the dtypes and which are frozen
  bool operator==(const CallSignature&) const = default;
};

/// `group.all_reduce` in chunks, because MPI counts elements in an int.
void all_reduce(const Group& group, void* data, int64_t count, DType dtype) {
  constexpr int64_t chunk = 1 << 27;
  for (int64_t first = 0; first < count; first += chunk) {
    group.all_reduce(static_cast<char*>(data) + first * item_size(dtype),
                     static_cast<int>(std::min(chunk, count - first)), dtype);
  }
}

/// Every process's signature, by rank. Each call begins with this message of fixed length, so
/// processes that disagree find out instead of waiting for each other.
std::vector<CallSignature> gather_signatures(const Group& group, const CallSignature& own) {
  if (group.rank < 0 || group.rank >= group.size || !group.all_reduce) {
    throw ValueError("a group needs an all_reduce, and a rank from 0 to its size - 1.");
  }
  std::vector<CallSignature> all(group.size);
  all[group.rank] = own;  // The others are zeros, so the sum gathers them.
  constexpr int64_t words = sizeof(CallSignature) / sizeof(int64_t);
  all_reduce(group, all.data(), group.size * words, DType::int64);
  return all;
}

/// Throws on every process unless all are about to do `action` on parameters of the same layout.
void check_agreement(const Group& group, Action action, const std::vector<Parameter>& parameters) {
  CallSignature own{action, std::ssize(parameters)};
  for (const Parameter& parameter : parameters) {
    const Tensor value = parameter.value();
    own.elements += value.size();
    const bool is_left_out = action == Action::average && !value.requires_grad();
    for (const char letter : text(value.dtype(), value.shape(), is_left_out ? "frozen" : "")) {
      own.layout = (own.layout ^ letter) * 0x100000001b3U;  // FNV-1a's step
    }
  }
  const std::vector<CallSignature> all = gather_signatures(group, own);
  for (int rank = 0; rank < group.size; ++rank) {
    const CallSignature& other = all[rank];
    if (other.action == Action::leave) {
      throw RuntimeError("rank ", rank,
                         " has ended. Every rank must take the same number of steps.");
    }
    if (other.action != action) {
      throw RuntimeError("rank ", rank, " called ", function_name(other.action),
                         " instead. Every rank must make the same calls in the same order.");
    }
    if (other != own) {
      throw ValueError("the parameters differ in number, shape or dtype: rank ", group.rank,
                       " has ", own.parameters, " with ", own.elements, " elements, and rank ",
                       rank, " has ", other.parameters, " with ", other.elements,
                       ". Build the same model on every rank, and freeze the same parts of it.");
    }
  }
}

/// Averages gradients as `dtype`, with one all-reduce. Its buffer holds all the gradients and then
/// a 1 or 0 for each, whose sum is the number of processes that have that gradient.
void average_as(DType dtype, const std::vector<Parameter>& parameters, const Group& group) {
  const Device device = parameters[0].value().device();
  std::vector<Tensor> parts;
  std::vector<float> has_gradient;
  for (const Parameter& parameter : parameters) {
    const Tensor gradient = parameter.grad();
    const Tensor given = gradient ? gradient.detach() : zeros_like(parameter.value());
    parts.push_back(reshape(to(astype(given, dtype), device), {given.size()}));
    has_gradient.push_back(gradient ? 1 : 0);
  }
  const int64_t count = std::ssize(parameters);
  parts.push_back(astype(tensor(has_gradient, {count}, device), dtype));

  Array flat = concat(parts).array().to(Device());  // new, so that it may be written
  all_reduce(group, flat.mutable_data(), flat.size(), dtype);
  has_gradient = slice(Tensor(flat), 0, -count).to_vector<float>();
  const Tensor means = to(Tensor(flat), device) / group.size;

  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor value = parameters[i].value();
    const Tensor mean = reshape(slice(means, 0, first, first + value.size()), value.shape());
    if (has_gradient[i] > 0)
      parameters[i].set_grad(to(astype(mean, value.dtype()), value.device()));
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
  const auto check = [&](const char* name, int value_if_alone) {
    const char* value = std::getenv(name);
    if (size > 1 || value == nullptr || std::strtol(value, nullptr, 10) <= value_if_alone) return;
    throw RuntimeError("distributed: ", name, " is ", value, ", but MPI sees only this process. ",
                       "Start the program with the launcher of the MPI library that it uses.");
  };
  for (const char* name : rank_variables) check(name, 0);
  for (const char* name : size_variables) check(name, 1);
}

void broadcast_parameters(const std::vector<Parameter>& parameters, const Group& group) {
  const Call call(function_name(Action::broadcast));
  if (group.size == 1) return;
  check_agreement(group, Action::broadcast, parameters);

  // Rank 0 sends its bytes and the others send zeros. Adding those as integers keeps every bit, of
  // -0 and NaN too. Each parameter is padded to whole words.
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
  const Call call(function_name(Action::average));
  if (group.size == 1) return;
  check_agreement(group, Action::average, parameters);

  for (const DType dtype : {DType::float32, DType::float64}) {
    std::vector<Parameter> same_dtype;
    for (const Parameter& parameter : parameters) {
      const Tensor value = parameter.value();
      if (value.requires_grad() && widened(value.dtype()) == dtype) same_dtype.push_back(parameter);
    }
    if (!same_dtype.empty()) average_as(dtype, same_dtype, group);
  }
}

bool leave(const Group& group) {
  if (group.size == 1) return true;
  const std::vector<CallSignature> all = gather_signatures(group, {Action::leave});
  return std::count(all.begin(), all.end(), CallSignature{Action::leave}) == group.size;
}

}  // namespace pullback::distributed
