// Keeps spilling's copies and the capture of a CUDA graph apart. A wait on any thread spoils a capture.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_set>

#include "patch.h"

namespace torcharena {

class Captures {
 public:
  // `finish_copies` runs before a capture begins, so that no copy needs a wait during it.
  static void follow(void (*finish_copies)()) {
    finish_copies_ = finish_copies;
    exchange_mode_ = reinterpret_cast<int (*)(int*)>(of_cuda_runtime("cudaThreadExchangeStreamCaptureMode"));
    if (redirect("cudaStreamEndCapture", end, stock_end_)) {
      redirect("cudaStreamBeginCapture", begin, stock_begin_);
    }
  }

  static bool any_is_open() { return any_is_open_; }

  // No capture begins or ends while this is held.
  [[nodiscard]] static auto hold() { return std::shared_lock(mutex_); }

  // While it lives, this thread may allocate and query events, and spoil no capture on another.
  class Relaxed {
   public:
    Relaxed() { exchange(); }
    Relaxed(const Relaxed&) = delete;
    ~Relaxed() { exchange(); }

   private:
    void exchange() {
      if (exchange_mode_) exchange_mode_(&mode_);
    }

    int mode_ = 2;  // cudaStreamCaptureModeRelaxed
  };

 private:
  template <typename Function>
  static bool redirect(const char* name, Function* ours, Function*& stock) {
    stock = reinterpret_cast<Function*>(of_cuda_runtime(name));
    return stock && overwrite(patcher.import_slot("libtorch_cuda.so", name, nullptr), ours);
  }

  static int begin(void* stream, int mode) {
    const std::lock_guard lock(mutex_);
    if (streams_.empty()) guarded(finish_copies_);
    const int error = stock_begin_(stream, mode);
    if (!error) streams_.insert(stream);
    any_is_open_ = !streams_.empty();
    return error;
  }

  // A capture that was spoilt ends too, with an error.
  static int end(void* stream, void** graph) {
    const std::lock_guard lock(mutex_);
    const int error = stock_end_(stream, graph);
    streams_.erase(stream);
    any_is_open_ = !streams_.empty();
    return error;
  }

  static inline void (*finish_copies_)();
  static inline int (*exchange_mode_)(int*);
  static inline decltype(&begin) stock_begin_;
  static inline decltype(&end) stock_end_;
  static inline std::atomic<bool> any_is_open_;
  static inline std::shared_mutex mutex_;
  static inline auto& streams_ = *new std::unordered_set<void*>;
};

}  // namespace torcharena
