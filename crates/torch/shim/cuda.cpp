// Lets Rust admit and count CUDA memory, while torch's own allocator stays in charge of it.
//
// The gate takes over the allocator's methods in its vtable, so older storages pass it too. Frees are
// heard through the report that the caching allocator sends to the profiler. That leaves each block
// its deleter, which `record_stream` and cudagraph trees go by, and torch's trace tracker would slow
// every later allocation down. All is found by name, so it needs no CUDA header or library.
#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "block_streams.h"
#include "patch.h"
#include "refusal.h"
#include "workspaces.h"

namespace torcharena {
namespace cuda {

// Room for a `Reservation` of Rust's.
struct Reserved {
  void* words[3];
};

// Mirrors `Level` in card.rs.
struct Level {
  size_t reserved;
  size_t in_use;
};

using Follower = void (*)(int8_t device, size_t in_use);

// Mirrors `Gate` in cuda.rs.
struct Gate {
  // False without a message means that nobody pays.
  bool (*reserve)(size_t bytes, Reserved* reserved, Refused* refused);
  // Torch has run out, with this message. False without a new one means that nothing is to be added.
  bool (*make_room)(size_t bytes, const char* message, Refused* refused);
  // A null block gives the bytes back.
  void (*settle)(Reserved* reserved, void* block, c10::DeleterFnPtr replaced);
  // Returns what `settle` was given as `replaced`.
  c10::DeleterFnPtr (*forget)(void* block);
};

namespace {

Gate rust;
bool has_cuda;
std::atomic<c10::Allocator*>* current_allocator;
void** report_slot;
// Without the gate there is no telling.
std::atomic<bool> has_started = true;
// The block that the caching allocator last handed to this thread, and its device's figures then.
thread_local struct {
  void* block;
  Level level;
} reported;
// While there is one, blocks that nobody pays for may spill too.
std::atomic<Follower> follower;

c10::DeleterFnPtr forget(void* block) {
  BlockStreams::take(block);
  return rust.forget(block);
}

// It runs under the device's lock, so before another thread can be given a freed address.
void hear_report(void* block, int64_t bytes, size_t in_use, size_t cached, c10::Device device) {
  if (bytes > 0) {
    reported = {block, {cached, in_use}};
  } else {
    forget(block);
  }
  if (const Follower follow = follower.load(std::memory_order_relaxed)) follow(device.index(), in_use);
  c10::reportMemoryUsageToProfiler(block, bytes, in_use, cached, device);
}

bool hears_reports() {
  return report_slot && std::atomic_ref(*report_slot).load() == reinterpret_cast<void*>(hear_report);
}

void free_unreported(void* block) {
  if (const c10::DeleterFnPtr deleter = forget(block)) deleter(block);
}

void free_wrapped(void* context) {
  const std::unique_ptr<c10::DataPtr> data(static_cast<c10::DataPtr*>(context));
  forget(data->get());
}

// cudaMallocAsync, pluggable allocators and uncached blocks send no report, and none of them goes by
// its deleter. Returns the deleter that Rust must keep.
c10::DeleterFnPtr hear_of_free(c10::DataPtr& data) {
  const c10::DeleterFnPtr deleter = data.get_deleter();
  if (data.get() == data.get_context()) {
    return data.compare_exchange_deleter(deleter, free_unreported) ? deleter : nullptr;
  }
  auto* inner = new c10::DataPtr(std::move(data));
  data = c10::DataPtr(inner->get(), inner, free_wrapped, inner->device());
  return nullptr;
}

c10::DeleterFnPtr hear_of_free(void*) { return nullptr; }  // `raw_delete` does
void* address(const c10::DataPtr& data) { return data.get(); }
void* address(void* block) { return block; }

[[noreturn]] void raise(const Refused& refused) {
  if (refused.is_failed_copy) throw CopyError({__func__, __FILE__, __LINE__}, refused.message);
  throw LimitError({__func__, __FILE__, __LINE__}, refused);
}

// Tries again for as long as Rust can make room.
auto persist(size_t bytes, auto stock) {
  while (true) {
    try {
      reported = {};
      return stock();
    } catch (const c10::OutOfMemoryError& error) {
      Refused refused{};
      if (rust.make_room(bytes, error.msg().c_str(), &refused)) continue;
      if (refused.message) raise(refused);
      throw;
    }
  }
}

template <typename Stock>
auto admit(c10::Allocator* self, size_t bytes, Stock stock) {
  // A pluggable allocator may only be serving a `MemPool` its segments.
  if (self != current_allocator->load(std::memory_order_relaxed)) return stock();
  if (!has_started.load(std::memory_order_relaxed)) has_started = true;
  Reserved reserved;
  Refused refused{};
  if (LastingWorkspaces::is_being_made() || !rust.reserve(bytes, &reserved, &refused)) {
    if (C10_UNLIKELY(refused.message) && !must_not_refuse) raise(refused);
    auto block = persist(bytes, stock);
    if constexpr (std::is_same_v<decltype(block), c10::DataPtr>) {
      if (follower && block && block.get() == reported.block) BlockStreams::allocated(block);
    }
    return block;
  }
  struct Settlement {
    Reserved* reserved;
    void* block = nullptr;
    c10::DeleterFnPtr replaced = nullptr;
    ~Settlement() { rust.settle(reserved, block, replaced); }
  } settlement{&reserved};
  auto block = persist(bytes, stock);
  if (address(block) && hears_reports()) {
    if (address(block) != reported.block) settlement.replaced = hear_of_free(block);
    settlement.block = address(block);
    if constexpr (std::is_same_v<decltype(block), c10::DataPtr>) BlockStreams::allocated(block);
  }
  return block;
}

#define PLUGGABLE "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
// Every allocator has these at the same places, and this is the one class that names its methods.
constexpr std::array kMethods{
    "_ZN" PLUGGABLE "8allocateEm",
    "_ZN" PLUGGABLE "9raw_allocEm",
    "_ZN" PLUGGABLE "21raw_alloc_with_streamEmP11CUstream_st",
    "_ZN" PLUGGABLE "10raw_deleteEPv",
    "_ZN" PLUGGABLE "12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE",
};
constexpr const char* kVtable = "_ZTVN" PLUGGABLE "E";
#undef PLUGGABLE

using Places = std::array<size_t, kMethods.size()>;

// The gate on one class of allocator. By the Itanium ABI, a method is a function that takes `this`.
template <int Number>
struct Gated {
  static inline void** vtable;
  static inline std::array<void*, kMethods.size()> stock;

  template <size_t Method, typename Result, typename... Rest>
  static Result allocate(c10::Allocator* self, size_t bytes, Rest... rest) {
    const auto call = reinterpret_cast<Result (*)(c10::Allocator*, size_t, Rest...)>(stock[Method]);
    return admit(self, bytes, [&] {
      return remembering<c10::OutOfMemoryError>([&] { return call(self, bytes, rest...); });
    });
  }

  static void raw_delete(c10::Allocator* self, void* block) {
    if (self == current_allocator->load(std::memory_order_relaxed)) forget(block);
    reinterpret_cast<void (*)(c10::Allocator*, void*)>(stock[3])(self, block);
  }

  // A `CUDAStream` is a `Stream` and no more.
  static void record_stream(c10::Allocator* self, const c10::DataPtr& block, c10::Stream stream) {
    reinterpret_cast<decltype(&record_stream)>(stock[4])(self, block, stream);
    BlockStreams::recorded(block.get(), stream);
  }

  static void install(void** table, const Places& places) {
    std::ranges::transform(places, stock.begin(), [&](size_t place) { return table[place]; });
    const bool is_whole = overwrite(table + places[4], record_stream) &&
                          overwrite(table + places[3], raw_delete) &&
                          overwrite(table + places[2], allocate<2, void*, void*>) &&
                          overwrite(table + places[1], allocate<1, void*>) &&
                          overwrite(table + places[0], allocate<0, c10::DataPtr>);
    if (is_whole) vtable = table;
  }
};

using Default = Gated<0>;
using Pluggable = Gated<1>;

void** current_vtable() { return vtable_of(current_allocator->load()); }

// The slots of an exported vtable, as an object's pointer to it sees them. Empty if there is none.
std::span<void*> exported_vtable(void* library, const char* name) {
  constexpr size_t kHeader = 2;  // the offset to the top, and the type
  Dl_info info;
  void *table = dlsym(library, name), *symbol = nullptr;
  if (!table || !dladdr1(table, &info, &symbol, RTLD_DL_SYMENT) || !symbol) return {};
  const size_t length = static_cast<const ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  return std::span(static_cast<void**>(table), length).subspan(kHeader);
}

void install() {
  void *core = loaded("libc10_cuda.so"), *operators = loaded("libtorch_cuda.so");
  // ROCm calls its devices "cuda" too.
  has_cuda = core || loaded("libc10_hip.so");
  has_started = has_cuda;
  if (!core || !operators) return;
  void* global = dlsym(core, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  void** slot =
      patcher.import_slot("libc10_cuda.so",
                          "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", nullptr);
  const std::span<void*> pluggable = exported_vtable(operators, kVtable);
  Places places;
  for (size_t method = 0; method < kMethods.size(); ++method) {
    void* function = dlsym(operators, kMethods[method]);
    if (!function || std::ranges::count(pluggable, function) != 1) return;
    places[method] = std::ranges::find(pluggable, function) - pluggable.begin();
  }
  if (!global || !overwrite(slot, hear_report)) return;
  report_slot = slot;
  current_allocator = static_cast<std::atomic<c10::Allocator*>*>(global);
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(current_allocator->load());
  has_started = !allocator || allocator->initialized();
  if (current_vtable() != pluggable.data()) Default::install(current_vtable(), places);
  // `change_current_allocator` may put one in charge later.
  Pluggable::install(pluggable.data(), places);
  LastingWorkspaces::follow();
}

}  // namespace

// Calls no CUDA function.
TA_API void ta_install_cuda_gate(const Patcher* lent, const Gate* gate) noexcept {
  patcher = *lent;
  rust = *gate;
  install();
}

TA_API void ta_follow_cuda(Follower follow) noexcept { follower = follow; }

// Zeros if the allocator sent no report.
TA_API Level ta_last_cuda_level() noexcept { return reported.level; }

TA_API bool ta_has_cuda() noexcept { return has_cuda; }

TA_API bool ta_cuda_is_gated() noexcept {
  return hears_reports() &&
         (current_vtable() == Default::vtable || current_vtable() == Pluggable::vtable);
}

TA_API bool ta_cuda_has_started() noexcept { return has_started.load(std::memory_order_relaxed); }

// For use inside an allocation, which starts CUDA anyway. Negative on failure.
TA_API int32_t ta_current_cuda_device() noexcept {
  int32_t index = -1;
  guarded([&] { index = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index(); });
  return index;
}

}  // namespace cuda
}  // namespace torcharena
