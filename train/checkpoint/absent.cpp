// Stands in for safetensors.cpp in a build without nlohmann-json.
#include "pullback/checkpoint.h"

namespace pullback {

constexpr const char* reason =
    "this build of the library has no C++ checkpoints. Install nlohmann-json and build it again.";

void save(const StateDict&, const std::string&) { throw RuntimeError("save: ", reason); }
void save_each(const std::vector<std::string>&, const std::function<Tensor(const std::string&)>&,
               const std::string&) {
  throw RuntimeError("save: ", reason);
}
StateDict load(const std::string&, Device) { throw RuntimeError("load: ", reason); }

}  // namespace pullback
