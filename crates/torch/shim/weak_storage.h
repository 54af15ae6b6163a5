// Our own weak references to storages, which never become strong and so give access to nothing.
#pragma once

#include <c10/core/StorageImpl.h>

#include <mutex>
#include <unordered_map>

namespace torcharena {

// A count is never above the true one. No `fork` finds the mutex taken: its users have the GIL, or
// hold `fork` back.
struct OwnWeakReferences {
  static inline std::mutex mutex;
  static inline auto& counts = *new std::unordered_map<const c10::StorageImpl*, size_t>;
};

}  // namespace torcharena
