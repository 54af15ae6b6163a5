// Puts a function of ours in the place of one of torch's: in a vtable, or in a table of imports.
#pragma once

#include <dlfcn.h>

#include <bit>

#include "shim.h"

namespace torcharena {

// Mirrors `Patcher` in patch.rs.
struct Patcher {
  // The slot through which the library with this file name calls a function, or null.
  // `address` is the function's if the library defines it, and otherwise null.
  void** (*import_slot)(const char* library, const char* function, void* address);
  bool (*redirect)(void** slot, void* function);
};

// Rust passes it to each function that installs something.
inline Patcher patcher;

template <typename Function>
bool overwrite(void** slot, Function* function) {
  return slot && patcher.redirect(slot, reinterpret_cast<void*>(function));
}

inline void* loaded(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

inline void* exported(const char* library, const char* function) {
  void* handle = loaded(library);
  return handle ? dlsym(handle, function) : nullptr;
}

// In the loader's order, which puts a preloaded library first.
inline void* of_cuda_runtime(const char* function) {
  void* found = dlsym(RTLD_DEFAULT, function);
  return found ? found : exported("libtorch_cuda.so", function);
}

inline void** own_import_slot(const char* library, const char* function) {
  void* address = exported(library, function);
  return address ? patcher.import_slot(library, function, address) : nullptr;
}

inline void** vtable_of(const void* object) { return *static_cast<void** const*>(object); }

// Replaces a virtual method, for all objects of this one's class. By the Itanium ABI, a pointer to
// such a method is one more than its offset in the vtable, and the method takes `this` first.
template <typename Method, typename Function>
bool override_method(const void* object, Method method, Function* ours, Function*& stock) {
  struct Parts {
    uintptr_t offset_plus_one, adjustment;
  };
  void** slot = vtable_of(object) + std::bit_cast<Parts>(method).offset_plus_one / sizeof(void*);
  stock = reinterpret_cast<Function*>(*slot);
  return overwrite(slot, ours);
}

}  // namespace torcharena
