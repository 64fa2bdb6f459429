// Puts an input's faults into words. Nothing here changes the verdict.
#pragma once

#include "autograd/check/input_check.h"

namespace pullback::check {

/// The lines of a diagnosis. `name` is the input's.
std::string explain(const Examiner& examiner, const std::string& name,
                    const std::vector<std::string>& output_names);

}  // namespace pullback::check
