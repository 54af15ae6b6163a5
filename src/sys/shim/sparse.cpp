// The dense tensors in which a sparse one keeps its indices and values.
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "shim.h"

namespace torcharena {

// Mirrors `Parts` in sparse.rs.
struct SparseParts {
  at::Tensor tensors[3];
  size_t count;
};

static_assert(sizeof(SparseParts) == 32);
ASSERT_OFFSET(SparseParts, count, 24);

// Makes nothing, and says so, for any other tensor. A subclass may only claim a sparse layout.
TA_API bool ta_sparse_parts(const at::Tensor* tensor, SparseParts* parts) noexcept {
  const c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    return new (parts) SparseParts{{coo->indices(), coo->values()}, 2};
  }
  if (const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    return new (parts) SparseParts{{csr->compressed_indices(), csr->plain_indices(), csr->values()}, 3};
  }
  return false;
}

TA_API void ta_sparse_parts_drop(SparseParts* parts) noexcept { parts->~SparseParts(); }

}  // namespace torcharena
