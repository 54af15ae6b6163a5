// Weak references to storages. One keeps a storage's address from being reused, but not its bytes.
#include "weak_storage.h"

#include "shim.h"

namespace torcharena {

// One that is not `harmless` counts as someone else's.
TA_API c10::StorageImpl* ta_storage_downgrade(c10::StorageImpl* storage, bool harmless) noexcept {
  const std::lock_guard lock(OwnWeakReferences::mutex);
  c10::StorageImpl* weak = c10::raw::intrusive_ptr::make_weak(storage);
  if (harmless) ++OwnWeakReferences::counts[weak];
  return weak;
}

TA_API void ta_weak_storage_drop(c10::StorageImpl* storage, bool harmless) noexcept {
  if (harmless) {
    const std::lock_guard lock(OwnWeakReferences::mutex);
    if (--OwnWeakReferences::counts[storage] == 0) OwnWeakReferences::counts.erase(storage);
  }
  c10::raw::weak_intrusive_ptr::decref(storage);
}

TA_API bool ta_weak_storage_is_alive(c10::StorageImpl* storage) noexcept {
  return c10::raw::weak_intrusive_ptr::use_count(storage) > 0;
}

TA_API PyObject* ta_storage_python_object(c10::StorageImpl* storage) noexcept {
  return storage->pyobj_slot()->load_pyobj();
}

// Whether the storage has a weak reference that is not harmless.
TA_API bool ta_storage_is_weakly_held(c10::StorageImpl* storage) noexcept {
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage);
  const size_t weak = borrowed.weak_use_count() - 1;
  borrowed.release();
  if (weak == 0) return false;
  const std::lock_guard lock(OwnWeakReferences::mutex);
  const auto own = OwnWeakReferences::counts.find(storage);
  return own == OwnWeakReferences::counts.end() || own->second < weak;
}

}  // namespace torcharena
