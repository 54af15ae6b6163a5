// Recognises a released tensor, for code that must read it without raising.
#pragma once

#include <ATen/core/TensorBase.h>

namespace torcharena {

// No real tensor has this key, and it outranks autograd and every backend. Some operators, such as
// the one behind `x.data = released`, would otherwise copy fields without calling a virtual method.
inline constexpr auto kTombstoneKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

inline bool is_tombstone(const at::TensorBase& tensor) {
  return tensor.key_set().has(kTombstoneKey);
}

}  // namespace torcharena
