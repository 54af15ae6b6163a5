// What the rest of the shim may ask about a tensor that was saved in an arena with `spill`.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include <optional>

namespace torcharena {

// Nothing if spilling does not hold this one. Otherwise a tensor that keeps the bytes in place and
// may only be read, or an undefined tensor if they have moved out. It takes no GIL for a plain tensor.
std::optional<at::Tensor> peek_at_spilled(const torch::autograd::SavedVariable& saved);

}  // namespace torcharena
