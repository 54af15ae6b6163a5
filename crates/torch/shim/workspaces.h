// Tells when torch is making a cuBLAS workspace that it will keep: one for each thread and stream, for as
// long as the process lives. Before 2.15 every workspace is such a one, and since then it is a setting.
#pragma once

#include <utility>

#include "patch.h"

namespace torcharena {

class LastingWorkspaces {
 public:
  // Each torch has some of these functions. They alone make workspaces.
  static void follow() {
    is_caching_ = reinterpret_cast<bool (*)()>(
        exported(kLibrary, "_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv"));
    Maker<0, void*>::wrap("_ZN2at4cuda24getCurrentCUDABlasHandleEv");
    Maker<1, void*, bool>::wrap("_ZN2at4cuda24getCurrentCUDABlasHandleEb");
    Maker<2, void*>::wrap("_ZN2at4cuda26getCurrentCUDABlasLtHandleEv");
    Maker<3, void*>::wrap("_ZN2at4cuda22getCUDABlasLtWorkspaceEv");
    Maker<4, void*, size_t>::wrap("_ZN2at4cuda22getCUDABlasLtWorkspaceEm");
    // By the Itanium ABI, it takes the place for its result, and returns that.
    Maker<5, void*, void*>::wrap("_ZN2at4cuda37getCurrentCUDABlasHandleWithWorkspaceEv");
  }

  // The setting is read once, so it is asked for only after torch has read it.
  static bool is_being_made() { return is_inside_ && (!is_caching_ || is_caching_()); }

 private:
  template <int Number, typename Result, typename... Arguments>
  struct Maker {
    static inline Result (*stock)(Arguments...);

    static Result call(Arguments... arguments) {
      struct Inside {
        bool before = std::exchange(is_inside_, true);
        ~Inside() { is_inside_ = before; }
      } inside;
      return stock(arguments...);
    }

    static void wrap(const char* name) {
      stock = reinterpret_cast<decltype(stock)>(exported(kLibrary, name));
      overwrite(own_import_slot(kLibrary, name), call);
    }
  };

  static constexpr const char* kLibrary = "libtorch_cuda.so";
  static inline bool (*is_caching_)();
  static inline thread_local bool is_inside_;
};

}  // namespace torcharena
