// Takes the memory from a GPU's storage and gives it back, and copies it to and from the host.
// Rust holds the storage's lock for all that does not allocate or free, so those take no GIL and dispatch
// nothing.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <mutex>

#include "block_streams.h"
#include "captures.h"
#include "shim.h"
#include "weak_storage.h"

namespace torcharena {

// Does not own the storage: the saved tensors that have claims on it do.
struct Movable {
  explicit Movable(c10::StorageImpl* storage) : storage(storage), device(storage->device()) {}

  c10::StorageImpl* storage;
  c10::Device device;
  // Those that its earlier blocks could serve. The program takes each new block for the first.
  Streams streams;
  // How many waits for the device had begun when it was found idle. Empty once it is used again.
  std::optional<uint64_t> idle_since;
  // The one on which torch will reuse its memory, if we allocated that.
  std::optional<c10::Stream> home;
  // A CUDA graph has its address.
  bool is_captured = false;
};

// Mirrors `Source` in spill/storage.rs.
struct Source {
  c10::Allocator* allocator;
  int8_t kind;
  int8_t index;
};

// Host memory for a part of a GPU's storage.
struct HostBuffer {
  c10::Device device;
  at::Tensor bytes;
  c10::Event done;
  bool is_copying = false;
};

namespace {

// What this thread's last allocation for a returning storage threw.
thread_local std::exception_ptr allocation_failure;

struct Gpu {
  // Made once, so that it gets in the way of few of the streams in torch's pool.
  std::optional<c10::Stream> side;
  // The waits for the whole device are numbered from one.
  std::atomic<uint64_t> waits_begun, last_wait_ended;
};

Gpu gpus[128];

// The stream is asked too, for a capture that began before the first arena with `spill`.
bool is_capturing(const auto& stream) {
  if (Captures::any_is_open()) return true;
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return false;
}

[[nodiscard]] auto outside_captures(c10::Device device) {
  auto held = Captures::hold();
  TORCH_CHECK(!is_capturing(current_stream(device)), "a CUDA graph is being captured");
  return held;
}

bool has_materializer(const auto& storage) {
  if constexpr (requires { storage.has_materializer(); }) return storage.has_materializer();
  return false;
}

c10::Stream side_stream(c10::Device device) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto& stream = gpus[device.index()].side;
  if (!stream) stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return *stream;
}

// No copy can start meanwhile, since each holds captures back.
void finish_copies() {
  for (const Gpu& gpu : gpus) {
    if (gpu.side) gpu.side->synchronize();
  }
}

void note_idle(Movable& movable) {
  if (!movable.idle_since) movable.idle_since = gpus[movable.device.index()].waits_begun.load();
}

// Any stream may still have work queued on an idle storage, and nothing tells which: a tensor that
// autograd holds needs no `record_stream`. None can be added, so any wait since then will do.
void wait_until_unused(Movable& movable) {
  note_idle(movable);
  Gpu& gpu = gpus[movable.device.index()];
  if (gpu.last_wait_ended > *movable.idle_since) return;
  const uint64_t wait = ++gpu.waits_begun;
  c10::impl::VirtualGuardImpl(movable.device.type()).synchronizeDevice(movable.device.index());
  gpu.last_wait_ended = wait;
}

at::Tensor as_bytes(c10::DataPtr data, size_t count) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(at::kByte, at::kStrided, data.device()));
  c10::Storage storage(c10::Storage::use_byte_size_t(), count, std::move(data));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(count)});
  return tensor;
}

c10::Device device_of(const Source& source) {
  return {static_cast<c10::DeviceType>(source.kind), source.index};
}

HostBuffer* new_buffer(const Source& source, c10::DataPtr memory, size_t bytes) {
  const c10::Device device = device_of(source);
  return new HostBuffer{device, as_bytes(std::move(memory), bytes), c10::Event(device.type())};
}

void start_copy(HostBuffer& buffer, void* address, bool is_to_host) {
  const auto held = outside_captures(buffer.device);
  const c10::Stream side = side_stream(buffer.device);
  // The current stream may still have work queued on a new block, from the tensor that had it before.
  if (!is_to_host) {
    c10::Event reached(buffer.device.type());
    reached.record(current_stream(buffer.device));
    reached.block(side);
  }
  const c10::StreamGuard on_side(side);
  at::Tensor to = as_bytes({address, buffer.device}, buffer.bytes.numel()), from = buffer.bytes;
  if (is_to_host) std::swap(to, from);
  try {
    at::native::copy_(to, from, /*non_blocking=*/true);
    buffer.done.record(side);
    buffer.is_copying = true;
  } catch (...) {
    // It may have been queued, with no event to wait for.
    guarded([&] { side.synchronize(); });
    throw;
  }
}

}  // namespace

TA_API Source ta_movable_source(const Movable* movable) noexcept {
  return {movable->storage->allocator(), static_cast<int8_t>(movable->device.type()),
          movable->device.index()};
}

TA_API bool ta_movable_has_only(const Movable* movable, size_t users) noexcept {
  auto storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim(movable->storage);
  const std::lock_guard lock(OwnWeakReferences::mutex);
  const auto own = OwnWeakReferences::counts.find(movable->storage);
  const size_t harmless = 1 + (own == OwnWeakReferences::counts.end() ? 0 : own->second);
  // A weak reference can become a strong one between two readings, and the other way round.
  const auto has_no_weak_users = [&] { return storage.weak_use_count() == harmless; };
  const bool has_only = has_no_weak_users() && storage.use_count() == users && has_no_weak_users();
  storage.release();
  std::atomic_thread_fence(std::memory_order_acquire);
  if (!has_only || movable->is_captured || has_materializer(*movable->storage)) return false;
  if (Captures::any_is_open()) return false;
  // Memory with a context of its own is shared, by copy-on-write or with another process.
  const c10::DataPtr& data = movable->storage->_mutable_data_ptr_no_checks();
  return data.get() == data.get_context();
}

TA_API size_t ta_movable_bytes(const Movable* movable) noexcept {
  return movable->storage->sym_nbytes().maybe_as_int().value_or(0);
}

TA_API void* ta_movable_address(const Movable* movable) noexcept {
  return movable->storage->_mutable_data_ptr_no_checks().get();
}

TA_API void ta_movable_note_idle(Movable* movable) noexcept { note_idle(*movable); }

TA_API void ta_movable_note_use(Movable* movable) noexcept {
  movable->idle_since.reset();
  const bool has_failed = guarded([&] {
    const c10::Stream current = current_stream(movable->device);
    movable->is_captured |= is_capturing(current);
    if (!movable->home) return;
    include(movable->streams, current);
    for (const c10::Stream& stream : movable->streams) {
      if (stream == *movable->home) continue;
      c10::impl::VirtualGuardImpl(stream.device_type())
          .recordDataPtrOnStream(movable->storage->_mutable_data_ptr_no_checks(), stream);
    }
  });
  movable->is_captured |= has_failed;
}

TA_API c10::DataPtr* ta_movable_detach(Movable* movable) noexcept {
  for (const c10::Stream& stream : BlockStreams::take(ta_movable_address(movable))) {
    include(movable->streams, stream);
  }
  auto* block = new c10::DataPtr(nullptr, movable->device);
  std::swap(*block, movable->storage->_mutable_data_ptr_no_checks());
  return block;
}

TA_API void ta_movable_attach(Movable* movable, c10::DataPtr* block) noexcept {
  movable->storage->set_data_ptr_noswap(std::move(*block));
  guarded([&] { movable->home = current_stream(movable->device); });
}

TA_API void ta_movable_drop(Movable* movable) noexcept { delete movable; }

TA_API c10::DataPtr* ta_block_allocate(const Source* source, size_t bytes) noexcept {
  try {
    const c10::DeviceGuard on_device(device_of(*source));
    return new c10::DataPtr(source->allocator->allocate(bytes));
  } catch (...) {
    allocation_failure = std::current_exception();
    return nullptr;
  }
}

TA_API void ta_block_drop(c10::DataPtr* block) noexcept { delete block; }

TA_API const char* ta_movable_wait(Movable* movable) noexcept {
  return guarded([&] {
    const c10::DeviceGuard on_device(movable->device);
    const auto held = outside_captures(movable->device);
    wait_until_unused(*movable);
  });
}

// Null if there is no such memory. It does not hold captures back, since it may take the GIL, which a
// thread that waits to begin one has. So one may begin at any moment.
TA_API HostBuffer* ta_buffer_pin(const Source* source, size_t bytes) noexcept {
  HostBuffer* buffer = nullptr;
  guarded([&] {
    const c10::DeviceGuard on_device(device_of(*source));
    if (is_capturing(current_stream(device_of(*source)))) return;
    const Captures::Relaxed relaxed;
    buffer = new_buffer(*source, at::getHostAllocator(c10::kCUDA)->allocate(bytes), bytes);
  });
  return buffer;
}

TA_API HostBuffer* ta_buffer_borrow(const Source* source, void* memory, size_t bytes) noexcept {
  return new_buffer(*source, {memory, c10::Device(c10::kCPU)}, bytes);
}

TA_API void* ta_buffer_address(const HostBuffer* buffer) noexcept { return buffer->bytes.data_ptr(); }

TA_API const char* ta_buffer_start(HostBuffer* buffer, void* address, bool is_to_host) noexcept {
  return guarded([&] { start_copy(*buffer, address, is_to_host); });
}

// The host waits, and not a stream. Torch reuses freed memory at once, and a host that ran ahead of
// the copies would need more of it than the limit allows.
TA_API const char* ta_buffer_finish(HostBuffer* buffer) noexcept {
  if (!std::exchange(buffer->is_copying, false)) return nullptr;
  return guarded([&] {
    const auto held = Captures::hold();
    if (!Captures::any_is_open()) buffer->done.synchronize();
  });
}

TA_API void ta_buffer_drop(HostBuffer* buffer) noexcept { delete buffer; }

TA_API void ta_empty_pinned_cache() noexcept {
  guarded([] {
    const auto held = Captures::hold();
    if (!Captures::any_is_open()) at::getHostAllocator(c10::kCUDA)->empty_cache();
  });
}

}  // namespace torcharena
