// Puts an input's failures into words. Nothing here changes whether the check passes.
#pragma once

#include "autograd/check/input_check.h"

namespace pullback::check {

/// The lines of the message for a check that has failures.
std::string diagnose(const InputCheck& check, const std::string& input_name,
                     const std::vector<std::string>& output_names);

}  // namespace pullback::check
