// Weak references to storages. One keeps a storage's address from being reused, but not its bytes.
#include "weak_storage.h"

#include <ATen/core/Tensor.h>

#include "shim.h"

namespace torcharena {

TA_API c10::StorageImpl* ta_storage_downgrade(const at::Tensor* tensor) noexcept {
  if (!tensor->defined()) return nullptr;
  c10::StorageImpl* storage = tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (!storage) return nullptr;
  const std::lock_guard lock(OwnWeakReferences::mutex);
  ++OwnWeakReferences::counts[c10::raw::intrusive_ptr::make_weak(storage)];
  return storage;
}

TA_API void ta_weak_storage_drop(c10::StorageImpl* storage) noexcept {
  {
    const std::lock_guard lock(OwnWeakReferences::mutex);
    if (--OwnWeakReferences::counts[storage] == 0) OwnWeakReferences::counts.erase(storage);
  }
  c10::raw::weak_intrusive_ptr::decref(storage);
}

}  // namespace torcharena
