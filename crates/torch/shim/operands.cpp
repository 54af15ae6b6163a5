// Records which storages a thread's operators are given, and those of its backward passes.
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <mutex>
#include <unordered_map>

#include "shim.h"

namespace torcharena {

struct Operands {
  // A weak reference frees nothing later than it would be, and keeps the address from being reused.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> seen;
  std::vector<c10::Storage> held;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

namespace {

// Guards the list and the `seen` of those in it. Never destroyed, since threads outlive `main`.
auto& recording_lock = *new std::mutex;
auto& recording = *new std::vector<Operands*>;

const c10::Storage* storage_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? &storage : nullptr;
}

void record_tensor(const at::Tensor& tensor) {
  const c10::Storage* storage = storage_of(tensor);
  if (!storage) return;
  const std::lock_guard guard(recording_lock);
  for (Operands* operands : recording) {
    operands->seen.try_emplace(storage->unsafeGetStorageImpl(), storage->getWeakStorageImpl());
  }
}

std::unique_ptr<at::ObserverContext> record_call(const at::RecordFunction& call) {
  each_tensor(call.inputs(), record_tensor);
  return nullptr;
}

}  // namespace

TA_API Operands* ta_start_recording() noexcept {
  auto* operands = new Operands;
  operands->callback = at::addThreadLocalCallback(at::RecordFunctionCallback(record_call)
                                                      .needsInputs(true)
                                                      .scopes({at::RecordScope::FUNCTION}));
  const std::lock_guard guard(recording_lock);
  recording.push_back(operands);
  return operands;
}

// Only the thread that started can remove its callback. One that stays finds nothing to record in.
TA_API void ta_stop_recording(Operands* operands, bool is_same_thread) noexcept {
  if (is_same_thread) guarded([&] { at::removeCallback(operands->callback); });
  const std::lock_guard guard(recording_lock);
  std::erase(recording, operands);
  std::erase_if(operands->seen, [](const auto& entry) { return entry.second.expired(); });
}

TA_API void ta_record_operand(const at::Tensor* tensor) noexcept {
  guarded([&] { record_tensor(*tensor); });
}

TA_API bool ta_was_operand(Operands* operands, const at::Tensor* tensor) noexcept {
  const c10::Storage* storage = storage_of(*tensor);
  const std::lock_guard guard(recording_lock);
  return storage && operands->seen.contains(storage->unsafeGetStorageImpl());
}

TA_API void ta_hold_storage(Operands* operands, const at::Tensor* tensor) noexcept {
  if (const c10::Storage* storage = storage_of(*tensor)) operands->held.push_back(*storage);
}

TA_API void ta_free_operands(Operands* operands) noexcept { delete operands; }

}  // namespace torcharena
