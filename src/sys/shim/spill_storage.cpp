// Takes the memory from a storage and gives it back, and copies a GPU's to and from the host.
// Rust calls all but `ta_block_*` under the storage's lock, so they take no GIL and dispatch nothing.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <mutex>

#include "shim.h"
#include "weak_storage.h"

namespace torcharena {

// Does not own the storage: the saved tensors that have claims on it do.
struct Movable {
  explicit Movable(c10::StorageImpl* storage) : storage(storage), device(storage->device()) {}

  c10::StorageImpl* storage;
  c10::Device device;
  // The streams that may have work on it queued.
  c10::SmallVector<c10::Stream, 1> streams;
  // The one on which torch will reuse its memory, if we allocated that.
  std::optional<c10::Stream> home;
  // A CUDA graph has its address.
  bool is_captured = false;
};

// Mirrors `Source` in spill/storage.rs.
struct Source {
  c10::Allocator* allocator;
  int8_t type;
  int8_t index;
};

static_assert(sizeof(Source) == 16);
ASSERT_OFFSET(Source, type, 8);
ASSERT_OFFSET(Source, index, 9);

// A part of a GPU's storage, in pinned host memory.
struct HostCopy {
  c10::Device device;
  size_t offset;
  at::Tensor bytes;
  c10::Event done;
};

namespace {

// What this thread's last allocation for a returning storage threw.
thread_local std::exception_ptr allocation_failure;

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// An older torch cannot tell. There, waiting for a copy during a capture raises.
bool is_capturing(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return false;
}

bool has_materializer(const auto& storage) {
  if constexpr (requires { storage.has_materializer(); }) return storage.has_materializer();
  return false;
}

// One for each device, so that it gets in the way of few of the streams in torch's pool.
c10::Stream side_stream(c10::Device device) {
  static std::mutex mutex;
  static std::optional<c10::Stream> streams[128];
  const std::lock_guard lock(mutex);
  auto& stream = streams[device.index()];
  if (!stream) stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return *stream;
}

at::Tensor as_bytes(c10::DataPtr data, size_t count) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(at::kByte, at::kStrided, data.device()));
  c10::Storage storage(c10::Storage::use_byte_size_t(), count, std::move(data));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(count)});
  return tensor;
}

// The copy's part of the storage whose memory is at `address`.
at::Tensor on_device_of(const HostCopy& copy, void* address) {
  return as_bytes({static_cast<char*>(address) + copy.offset, copy.device}, copy.bytes.numel());
}

// Copies on the side stream, once these streams have done all that is queued on them now.
void start_copy(HostCopy& copy, at::Tensor to, const at::Tensor& from,
                c10::ArrayRef<c10::Stream> after) {
  const c10::Stream side = side_stream(copy.device);
  for (const c10::Stream& stream : after) {
    TORCH_CHECK(!is_capturing(stream), "a CUDA graph is being captured");
    c10::Event reached(copy.device.type());
    reached.record(stream);
    reached.block(side);
  }
  const c10::StreamGuard on_side(side);
  at::native::copy_(to, from, /*non_blocking=*/true);
  copy.done.record(side);
}

c10::Stream note_stream(Movable& movable) {
  const c10::Stream stream = current_stream(movable.device);
  if (std::ranges::count(movable.streams, stream) == 0) movable.streams.push_back(stream);
  return stream;
}

}  // namespace

TA_API void ta_movable_source(const Movable* movable, Source* source) noexcept {
  *source = {movable->storage->allocator(), static_cast<int8_t>(movable->device.type()),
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

TA_API void ta_movable_note_use(Movable* movable) noexcept {
  if (movable->device.is_cpu()) return;
  const bool has_failed = guarded([&] {
    const c10::Stream stream = note_stream(*movable);
    movable->is_captured |= is_capturing(stream);
    if (movable->home && stream != *movable->home) {
      c10::impl::VirtualGuardImpl(stream.device_type())
          .recordDataPtrOnStream(movable->storage->_mutable_data_ptr_no_checks(), stream);
    }
  });
  movable->is_captured |= has_failed;
}

TA_API c10::DataPtr* ta_movable_detach(Movable* movable) noexcept {
  movable->streams.clear();
  auto* block = new c10::DataPtr(nullptr, movable->device);
  std::swap(*block, movable->storage->_mutable_data_ptr_no_checks());
  return block;
}

TA_API void ta_movable_attach(Movable* movable, c10::DataPtr* block) noexcept {
  movable->storage->set_data_ptr_noswap(std::move(*block));
  if (!movable->device.is_cpu()) guarded([&] { movable->home = note_stream(*movable); });
}

TA_API void ta_movable_drop(Movable* movable) noexcept { delete movable; }

TA_API c10::DataPtr* ta_block_allocate(const Source* source, size_t bytes) noexcept {
  try {
    const c10::Device device(static_cast<c10::DeviceType>(source->type), source->index);
    const c10::DeviceGuard on_device(device);
    return new c10::DataPtr(source->allocator->allocate(bytes));
  } catch (...) {
    allocation_failure = std::current_exception();
    return nullptr;
  }
}

TA_API void ta_block_drop(c10::DataPtr* block) noexcept { delete block; }

TA_API const char* ta_host_copy_start(Movable* movable, size_t offset, size_t bytes,
                                      HostCopy** started) noexcept {
  return guarded([&] {
    const c10::Device device = movable->device;
    const c10::DeviceGuard on_device(device);
    at::Tensor pinned = as_bytes(at::getHostAllocator(device.type())->allocate(bytes), bytes);
    std::unique_ptr<HostCopy> copy(new HostCopy{device, offset, pinned, c10::Event(device.type())});
    note_stream(*movable);
    start_copy(*copy, pinned, on_device_of(*copy, ta_movable_address(movable)), movable->streams);
    *started = copy.release();
  });
}

// The current stream may still have work queued on the block, from the tensor that had it before.
TA_API const char* ta_host_copy_return(HostCopy* copy, void* address) noexcept {
  return guarded([&] {
    start_copy(*copy, on_device_of(*copy, address), copy->bytes, current_stream(copy->device));
  });
}

// The host waits, and not a stream. Torch reuses freed memory at once, and a host that ran ahead of
// the copies would need more of it than the limit allows.
TA_API const char* ta_host_copy_finish(HostCopy* copy) noexcept {
  return guarded([&] { copy->done.synchronize(); });
}

TA_API void ta_host_copy_drop(HostCopy* copy) noexcept { delete copy; }

}  // namespace torcharena
