// libtorch's CPU allocator: asks Rust for each block, and passes on what Rust declines.
#include <c10/core/CPUAllocator.h>

#include <forward_list>

#include "shim.h"

namespace torcharena {
namespace {

// Mirrors `Refused` in allocator.rs.
struct Refused {
  const char* message;
  size_t account;
};

static_assert(sizeof(Refused) == 16);
ASSERT_OFFSET(Refused, account, 8);

// Returns a block, or null. With null, a message means a refusal; none means "not ours".
using Allocate = void* (*)(size_t bytes, Refused* refused);
using Elaborate = const char* (*)(size_t account);
using Free = bool (*)(void* block);

Allocate rust_allocate;
Elaborate rust_elaborate;
Free rust_free;
c10::Allocator* previous;

// Torch allocates under its own locks, where waiting for the GIL could deadlock. So what needs the
// GIL is added to the text when that is read, as the exception is handed to Python.
struct LimitError final : c10::OutOfMemoryError {
  LimitError(c10::SourceLocation location, Refused refused)
      : OutOfMemoryError(location, refused.message), account_(refused.account) {}

  const char* what() const noexcept override { return elaborated(OutOfMemoryError::what()); }

  const char* what_without_backtrace() const noexcept override {
    return elaborated(OutOfMemoryError::what_without_backtrace());
  }

 private:
  const char* elaborated(const char* text) const noexcept {
    const char* more = account_ ? rust_elaborate(account_) : nullptr;
    if (more) guarded([&] { text = texts_.emplace_front(std::string(text) + more).c_str(); });
    return text;
  }

  size_t account_;
  // Keeps each answer valid. Rust has more to say only under the GIL, which guards this too.
  mutable std::forward_list<std::string> texts_;
};

// oneDNN frees by address alone, and may have had the block from either allocator.
void free_either(void* block) {
  if (rust_free(block)) {
    c10::profiledCPUMemoryReporter().Delete(block);
  } else {
    previous->raw_deallocate(block);
  }
}

struct PoolAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    Refused refused{};
    if (void* block = rust_allocate(bytes, &refused)) {
      c10::DataPtr data(block, block, &free_block, c10::Device(c10::kCPU));
      c10::profiledCPUMemoryReporter().New(block, bytes);
      return data;
    }
    if (C10_UNLIKELY(refused.message)) {
      c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
      throw LimitError({__func__, __FILE__, __LINE__}, refused);
    }
    return previous->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_either; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void free_block(void* block) {
  c10::profiledCPUMemoryReporter().Delete(block);
  rust_free(block);
}

TA_API void ta_install_allocator(Allocate allocate, Elaborate elaborate, Free free) noexcept {
  rust_allocate = allocate;
  rust_elaborate = elaborate;
  rust_free = free;
  // Made now, since a `fork` during its first use would leave the child waiting for it.
  c10::profiledCPUMemoryReporter();
  previous = c10::GetCPUAllocator();
  // Never destroyed: storages point to it until the process ends.
  c10::SetCPUAllocator(new PoolAllocator, /*priority=*/1);
}

}  // namespace torcharena
