// Weak references to storages. One keeps a storage's address from being reused, but not its bytes.
#include <ATen/core/Tensor.h>

#include "shim.h"

namespace torcharena {

TA_API c10::StorageImpl* ta_storage_downgrade(const at::Tensor* tensor) noexcept {
  if (!tensor->defined()) return nullptr;
  c10::StorageImpl* storage = tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage ? c10::raw::intrusive_ptr::make_weak(storage) : nullptr;
}

TA_API void ta_weak_storage_drop(c10::StorageImpl* storage) noexcept {
  c10::raw::weak_intrusive_ptr::decref(storage);
}

}  // namespace torcharena
