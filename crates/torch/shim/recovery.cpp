// Undoes what torch leaves half done when an allocation fails, so that the caller can try again.
#include <ATen/core/Tensor.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <unwind.h>

#include "patch.h"
#include "refusal.h"

namespace torcharena {
namespace recovery {

// Growth. Torch sets a tensor's sizes, and for `set_` its storage, before it allocates. The tensor
// would then reach past its storage.

inline c10::TensorImpl* impl_of(c10::TensorImpl* tensor) { return tensor; }
inline c10::TensorImpl* impl_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

template <int Number, typename Signature>
struct Growth;

template <int Number, typename Result, typename Self, typename... Rest>
struct Growth<Number, Result(Self, Rest...)> {
  static inline Result (*stock)(Self, Rest...);
  static constexpr bool kReplacesStorage = (std::is_same_v<Rest, c10::Storage> || ...);

  static Result grow(Self self, Rest... rest) {
    c10::TensorImpl* tensor = impl_of(self);
    if (tensor->has_symbolic_sizes_strides()) return stock(self, std::move(rest)...);
    const at::DimVector sizes(tensor->sizes()), strides(tensor->strides());
    const int64_t offset = tensor->storage_offset();
    c10::Storage storage = kReplacesStorage ? tensor->unsafe_storage() : c10::Storage();
    try {
      return stock(self, std::move(rest)...);
    } catch (const c10::Error&) {
      guarded([&] {
        if (storage) tensor->set_storage_keep_dtype(std::move(storage));
        tensor->set_sizes_and_strides(sizes, strides, offset);
      });
      throw;
    }
  }

  // A library calls even its own exported functions through its table of imports.
  static bool install(const char* home, const char* symbol) {
    stock = reinterpret_cast<decltype(stock)>(exported(home, symbol));
    return !loaded(home) || overwrite(own_import_slot(home, symbol), grow);
  }
};

inline bool undo_failed_growth() {
  using Sizes = c10::IntArrayRef;
  using Format = std::optional<c10::MemoryFormat>;
  using Resize = const at::Tensor&(const at::Tensor&, Sizes, Format);
  using ResizeSymbolic = const at::Tensor&(const at::Tensor&, c10::SymIntArrayRef, Format);
  using ResizeImpl = c10::TensorImpl*(c10::TensorImpl*, Sizes, at::OptionalIntArrayRef, bool);
  using Set = at::Tensor&(at::Tensor&, c10::Storage, int64_t, Sizes, Sizes);
#define RESIZE(name, size) \
  "_ZN2at6native" name "ERKNS_6TensorEN3c108ArrayRefI" size "EESt8optionalINS4_12MemoryFormatEE"
#define SET(name) "_ZN2at6native" name "ERNS_6TensorEN3c107StorageElNS3_8ArrayRefIlEES6_"
  const char *cpu = "libtorch_cpu.so", *cuda = "libtorch_cuda.so";
  const char* resize_impl =
      "_ZN2at6native16resize_impl_cpu_EPN3c1010TensorImplENS1_8ArrayRefIlEENS1_16OptionalArrayRefIlEEb";
  return Growth<0, Resize>::install(cpu, RESIZE("7resize_", "l")) &&
         Growth<0, ResizeSymbolic>::install(cpu, RESIZE("14resize__symint", "NS4_6SymIntE")) &&
         Growth<0, Set>::install(cpu, SET("16set_storage_cpu_")) &&
         Growth<0, ResizeImpl>::install(cpu, resize_impl) &&
         Growth<1, Resize>::install(cuda, RESIZE("12resize_cuda_", "l")) &&
         Growth<1, Set>::install(cuda, SET("17set_storage_cuda_"));
#undef RESIZE
#undef SET
}

// Copy on write. Torch gives up a storage's share in the bytes, and only then allocates its copy.

#if TORCH_SINCE(2, 16)
// It now allocates first.
inline bool undo_failed_copies() { return true; }
#else
using Shares = c10::impl::cow::COWDeleterContext;

struct GivenUp {
  Shares* shares;
  // Freeing a storage gives a share up too, but in another function than the one that copies.
  void* caller;
};

inline thread_local GivenUp given_up;

inline auto give_up_share(Shares* shares) {
  given_up = {shares, __builtin_return_address(0)};
  return shares->decrement_refcount();
}

inline c10::DataPtr copy_shared_bytes(c10::Allocator* allocator, const void* data, size_t bytes) {
  const auto [shares, caller] = std::exchange(given_up, {});
  void* own_caller = __builtin_return_address(0);
  try {
    return allocator->clone(data, bytes);
  } catch (const c10::Error&) {
    const bool has_given_up =
        shares && _Unwind_FindEnclosingFunction(caller) == _Unwind_FindEnclosingFunction(own_caller);
    if (!has_given_up || !guarded([&] { shares->increment_refcount(); })) throw;
  }
  // Another thread has given up the last share meanwhile, and is waiting to take the bytes away.
  must_not_refuse = true;
  const auto reset = c10::make_scope_exit([] { must_not_refuse = false; });
  return allocator->clone(data, bytes);
}

inline bool undo_failed_copies() {
  const auto slot = [](const char* symbol) { return own_import_slot("libc10.so", symbol); };
  return overwrite(slot("_ZN3c109Allocator5cloneEPKvm"), copy_shared_bytes) &&
         overwrite(slot("_ZN3c104impl3cow17COWDeleterContext18decrement_refcountEv"), give_up_share);
}
#endif

// Backward. The nodes that were ready when a pass failed stay in its thread's queue until the next
// pass, and hold their gradients and all the graph behind them.

using torch::autograd::Engine;
using torch::autograd::GraphTask;
using torch::autograd::ReadyQueue;

template <typename Tasks>
void drop_all(Tasks& tasks, std::mutex& mutex) {
  Tasks dropped;
  const std::lock_guard lock(mutex);
  dropped.swap(tasks);
}

// Torch exports no way to empty the queue. An explicit instantiation may name private members.
template <auto Tasks, auto Mutex>
struct QueueAccess {
  friend void drop_tasks(ReadyQueue& queue) { drop_all(queue.*Tasks, queue.*Mutex); }
};

void drop_tasks(ReadyQueue& queue);
template struct QueueAccess<&ReadyQueue::heap_, &ReadyQueue::mutex_>;

template <typename Method>
struct Pass;

template <typename Result, typename... Rest>
struct Pass<Result (Engine::*)(const std::shared_ptr<GraphTask>&, Rest...)> {
  static inline Result (*stock)(Engine*, const std::shared_ptr<GraphTask>&, Rest...);

  static Result run(Engine* engine, const std::shared_ptr<GraphTask>& pass, Rest... rest) {
    Result result = stock(engine, pass, std::forward<Rest>(rest)...);
    // A pass inside another shares its queue, which the outer one goes on emptying.
    if (pass->has_error_ && pass->reentrant_depth_ == 0) drop_tasks(*pass->cpu_ready_queue_);
    return result;
  }
};

inline bool empty_failed_passes() {
  constexpr auto method = &Engine::execute_with_graph_task;
  using Hook = Pass<std::remove_const_t<decltype(method)>>;
  return override_method(&Engine::get_default_engine(), method, Hook::run, Hook::stock);
}

}  // namespace recovery

// Null, or the part of torch that could not be patched.
TA_API const char* ta_install_recovery(const Patcher* lent) noexcept {
  patcher = *lent;
  if (!recovery::undo_failed_growth()) return "resizing";
  if (!recovery::undo_failed_copies()) return "copy on write";
  return recovery::empty_failed_passes() ? nullptr : "autograd engine";
}

}  // namespace torcharena
