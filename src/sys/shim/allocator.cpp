// libtorch's CPU allocator: asks Rust for each block, and passes on what Rust declines.
#include <c10/core/CPUAllocator.h>

#include "refusal.h"

namespace torcharena {
namespace {

// Returns a block, or null. With null, a message means a refusal; none means "not ours".
using Allocate = void* (*)(size_t bytes, Refused* refused);
using Free = bool (*)(void* block);

Allocate rust_allocate;
Free rust_free;
c10::Allocator* previous;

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
