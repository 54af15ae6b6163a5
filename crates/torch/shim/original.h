// Remembers the tensor that autograd was given to save, without keeping its storage in use.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>

#include <memory>
#include <mutex>
#include <ranges>
#include <unordered_map>

namespace torcharena {

// Where a tensor's elements are.
struct Placement {
  explicit Placement(const at::TensorBase& tensor)
      : storage(tensor.storage().unsafeGetStorageImpl()),
        offset(tensor.storage_offset()),
        sizes(tensor.sizes()),
        strides(tensor.strides()) {}

  bool operator==(const Placement&) const = default;

  const c10::StorageImpl* storage;
  int64_t offset;
  at::DimVector sizes, strides;
};

// The tensor that autograd was given. A Python function must get one object for it, however often it
// saves or unpacks it, so such a function's saved variables share this and change it under the GIL.
class Original {
 public:
  explicit Original(const at::Tensor& given) : tensor(given.getIntrusivePtr()), placement_(given) {
    list();
  }

  Original(const Original&) = delete;
  ~Original() { unlist(); }

  static std::shared_ptr<Original> of(const at::Tensor& tensor) {
    return std::make_shared<Original>(tensor);
  }

  // After `saved.data = other`, or `saved.set_(other)` under a preserved version, backward computes
  // with `other`. So such a tensor is kept, as autograd would have kept it. The GIL is not involved.
  static void note_change(const at::TensorBase& changed, bool has_new_data) {
    if (!changed.defined() || changed.weak_use_count() == 1) return;
    const std::lock_guard lock(mutex_);
    const auto [first, last] = by_tensor_.equal_range(changed.unsafeGetTensorImpl());
    for (const auto& [_, original] : std::ranges::subrange(first, last)) {
      if (original->kept_.defined()) continue;
      if (has_new_data || original->placement_ != Placement(changed)) original->kept_ = changed;
    }
  }

  static void survive_forks() {
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  static std::shared_ptr<Original> shared_within_node(const at::Tensor& tensor) {
    thread_local std::unordered_map<c10::TensorImpl*, std::weak_ptr<Original>> saved;
    thread_local uint64_t node;
    if (const uint64_t now = at::sequence_number::peek(); std::exchange(node, now) != now) saved.clear();
    std::weak_ptr<Original>& known = saved[tensor.unsafeGetTensorImpl()];
    auto original = known.lock();
    if (!original) known = original = of(tensor);
    return original;
  }

  // Has `successor` stand for a tensor that has gone, and keeps it until another node needs one kept.
  static void revive(const std::shared_ptr<Original>& original, const at::Tensor& successor) {
    thread_local std::vector<std::weak_ptr<Original>> kept;
    thread_local const void* keeper;
    original->unlist();
    original->tensor = WeakTensor(successor.getIntrusivePtr());
    original->list();
    const void* node = torch::autograd::get_current_node().get();
    if (!node) return;
    if (std::exchange(keeper, node) != node) {
      for (const auto& weak : std::exchange(kept, {})) {
        if (const auto earlier = weak.lock()) std::exchange(earlier->revived, {});
      }
    }
    std::exchange(original->revived, successor);
    kept.push_back(original);
  }

  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  WeakTensor tensor;
  at::Tensor revived;

 private:
  void list() {
    const std::lock_guard lock(mutex_);
    by_tensor_.emplace(tensor._unsafe_get_target(), this);
  }

  void unlist() {
    const std::lock_guard lock(mutex_);
    auto entry = by_tensor_.equal_range(tensor._unsafe_get_target()).first;
    while (entry->second != this) ++entry;
    by_tensor_.erase(entry);
  }

  Placement placement_;
  at::TensorBase kept_;
  // Nothing is freed or waited for under it.
  static inline std::mutex mutex_;
  // The weak references keep these addresses from being reused.
  static inline auto& by_tensor_ = *new std::unordered_multimap<const c10::TensorImpl*, Original*>;
};

}  // namespace torcharena
