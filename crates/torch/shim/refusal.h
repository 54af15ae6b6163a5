// The error for an allocation that Rust refuses, on any device.
#pragma once

#include <algorithm>
#include <array>
#include <forward_list>
#include <mutex>
#include <thread>

#include "shim.h"

namespace torcharena {

// Mirrors `Refused` in router.rs.
struct Refused {
  const char* message;
  size_t account;
  uint8_t device;
  bool is_failed_copy;
};

using Elaborate = const char* (*)(size_t account, uint8_t device);

inline Elaborate rust_elaborate;

// Set around an allocation that torch could not survive the failure of.
inline thread_local bool must_not_refuse;

// The messages of the latest allocations that failed. TorchScript turns any error into a plain one,
// and the stock CPU allocator's is plain already, so only the message tells where it came from.
class FailedAllocations {
 public:
  static void remember(std::string_view message) {
    if (const auto lock = lock_briefly()) messages_[count_++ % messages_.size()] = message;
  }

  static bool is_quoted_in(std::string_view text) {
    const auto lock = lock_briefly();
    return lock && std::ranges::any_of(messages_, [&](const std::string& message) {
             return !message.empty() && text.find(message) != text.npos;
           });
  }

 private:
  // A `fork` may have left it locked for good.
  static std::unique_lock<std::mutex> lock_briefly() {
    std::unique_lock lock(mutex_, std::defer_lock);
    for (int tries = 0; tries < 1000 && !lock.try_lock(); ++tries) std::this_thread::yield();
    return lock;
  }

  static inline std::mutex mutex_;
  static inline auto& messages_ = *new std::array<std::string, 64>;
  static inline size_t count_;
};

template <typename Error>
auto remembering(auto allocate) {
  try {
    return allocate();
  } catch (const Error& error) {
    FailedAllocations::remember(error.msg());
    throw;
  }
}

// Room could not be made, because a copy from a GPU failed. Programs answer an out-of-memory error
// with a smaller batch, which would not help.
struct CopyError final : c10::Error {
  using Error::Error;
};

// Torch allocates under its own locks, where waiting for the GIL could deadlock. So what needs the
// GIL is added to the text when that is read, as the exception is handed to Python.
struct LimitError final : c10::OutOfMemoryError {
  LimitError(c10::SourceLocation location, Refused refused)
      : OutOfMemoryError(location, refused.message),
        account_(refused.account),
        device_(refused.device) {
    FailedAllocations::remember(refused.message);
  }

  const char* what() const noexcept override { return elaborated(OutOfMemoryError::what()); }

  const char* what_without_backtrace() const noexcept override {
    return elaborated(OutOfMemoryError::what_without_backtrace());
  }

 private:
  const char* elaborated(const char* text) const noexcept {
    const char* more = account_ || device_ ? rust_elaborate(account_, device_) : nullptr;
    if (more) guarded([&] { text = texts_.emplace_front(std::string(text) + more).c_str(); });
    return text;
  }

  size_t account_;
  uint8_t device_;
  // Keeps each answer valid. Rust has more to say only under the GIL, which guards this too.
  mutable std::forward_list<std::string> texts_;
};

}  // namespace torcharena
