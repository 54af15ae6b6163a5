// The error for an allocation that Rust refuses, on any device.
#pragma once

#include <forward_list>

#include "shim.h"

namespace torcharena {

// Mirrors `Refused` in allocator.rs.
struct Refused {
  const char* message;
  size_t account;
  uint8_t device;
};

static_assert(sizeof(Refused) == 24);
ASSERT_OFFSET(Refused, account, 8);
ASSERT_OFFSET(Refused, device, 16);

using Elaborate = const char* (*)(size_t account, uint8_t device);

inline Elaborate rust_elaborate;

// Torch allocates under its own locks, where waiting for the GIL could deadlock. So what needs the
// GIL is added to the text when that is read, as the exception is handed to Python.
struct LimitError final : c10::OutOfMemoryError {
  LimitError(c10::SourceLocation location, Refused refused)
      : OutOfMemoryError(location, refused.message),
        account_(refused.account),
        device_(refused.device) {}

  const char* what() const noexcept override { return elaborated(OutOfMemoryError::what()); }

  const char* what_without_backtrace() const noexcept override {
    return elaborated(OutOfMemoryError::what_without_backtrace());
  }

 private:
  const char* elaborated(const char* text) const noexcept {
    const char* more = account_ ? rust_elaborate(account_, device_) : nullptr;
    if (more) guarded([&] { text = texts_.emplace_front(std::string(text) + more).c_str(); });
    return text;
  }

  size_t account_;
  uint8_t device_;
  // Keeps each answer valid. Rust has more to say only under the GIL, which guards this too.
  mutable std::forward_list<std::string> texts_;
};

}  // namespace torcharena
