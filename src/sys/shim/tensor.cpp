// Reads a tensor's fields. Nothing here dispatches, so nothing here calls Python.
#include <torch/csrc/autograd/variable.h>

#include "shim.h"
#include "tombstone.h"

namespace torcharena {

namespace autograd = torch::autograd;

// Mirrors `Facts` in tensor.rs.
struct Facts {
  size_t users;
  const void* storage;
  size_t storage_users;
  size_t storage_bytes;
  void* block;
  const at::Tensor* base;
  const at::Tensor* grad;
  void* python_object;
  const int64_t* sizes;
  size_t rank;
  size_t element_bytes;
  int32_t dtype;
  bool resizable;
  bool requires_grad;
  bool is_on_cpu;
  uint8_t gpu;
  const void* id;
  const void* node;
};

static_assert(sizeof(Facts) == 112);
ASSERT_OFFSET(Facts, storage, 8);
ASSERT_OFFSET(Facts, storage_users, 16);
ASSERT_OFFSET(Facts, storage_bytes, 24);
ASSERT_OFFSET(Facts, block, 32);
ASSERT_OFFSET(Facts, base, 40);
ASSERT_OFFSET(Facts, grad, 48);
ASSERT_OFFSET(Facts, python_object, 56);
ASSERT_OFFSET(Facts, sizes, 64);
ASSERT_OFFSET(Facts, rank, 72);
ASSERT_OFFSET(Facts, element_bytes, 80);
ASSERT_OFFSET(Facts, dtype, 88);
ASSERT_OFFSET(Facts, resizable, 92);
ASSERT_OFFSET(Facts, requires_grad, 93);
ASSERT_OFFSET(Facts, is_on_cpu, 94);
ASSERT_OFFSET(Facts, gpu, 95);
ASSERT_OFFSET(Facts, id, 96);
ASSERT_OFFSET(Facts, node, 104);

TA_API const char* ta_tensor_facts(const at::Tensor* tensor, Facts* facts) noexcept {
  return guarded([&] {
    if (!tensor->defined()) return;
    c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
    facts->id = impl;
    facts->is_on_cpu = impl->key_set().has_backend(c10::BackendComponent::CPUBit);
    facts->users = tensor->use_count();
    facts->python_object = impl->pyobj_slot()->load_pyobj();
    facts->dtype = static_cast<int32_t>(tensor->scalar_type());
    facts->element_bytes = impl->dtype().itemsize();
    if (const c10::Storage& storage = impl->unsafe_storage()) {
      c10::StorageImpl* bytes = storage.unsafeGetStorageImpl();
      const c10::DataPtr& data = bytes->_mutable_data_ptr_no_checks();
      facts->storage = bytes;
      facts->storage_users = storage.use_count();
      facts->resizable = bytes->resizable();
      if (data.get_deleter() == &free_block) facts->block = data.get_context();
      if (data.device().is_cuda()) {
        facts->gpu = data.device().index() + 1;
        facts->block = data.get();
      }
      if (data && !bytes->sym_nbytes().is_heap_allocated()) facts->storage_bytes = bytes->nbytes();
    }
    if (const auto* meta = autograd::impl::get_autograd_meta(*tensor)) {
      facts->requires_grad = !is_tombstone(*tensor) && meta->requires_grad();
      facts->node = meta->grad_fn_.get();
      if (meta->grad_.defined()) facts->grad = &meta->grad_;
      const auto* view = autograd::impl::get_view_autograd_meta(*tensor);
      if (view && view->has_bw_view()) facts->base = &view->get_backward_view().base_;
    }
    if (!impl->is_nested() && !impl->has_symbolic_sizes_strides()) {
      facts->sizes = impl->sizes_default().data();
      facts->rank = impl->sizes_default().size();
    }
  });
}

struct Geometry {
  std::vector<int64_t> sizes, strides;
  int64_t offset;
};

// Null for a tensor that is not plainly strided.
TA_API Geometry* ta_geometry_of(const at::Tensor* tensor) noexcept {
  const c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
  const bool is_plain = typeid(*impl) == typeid(c10::TensorImpl) || impl->is_quantized();
  if (!is_plain || impl->is_python_dispatch()) return nullptr;
  Geometry* geometry = nullptr;
  guarded([&] {
    geometry = new Geometry{impl->sizes().vec(), impl->strides().vec(), impl->storage_offset()};
  });
  return geometry;
}

// Frees `geometry`, after giving it to `tensor` unless that is null.
TA_API void ta_geometry_restore(Geometry* geometry, const at::Tensor* tensor) noexcept {
  const std::unique_ptr<Geometry> old(geometry);
  if (!tensor) return;
  guarded([&] {
    tensor->unsafeGetTensorImpl()->set_sizes_and_strides(old->sizes, old->strides, old->offset);
  });
}

TA_API bool ta_is_grad_enabled() noexcept { return c10::GradMode::is_enabled(); }

TA_API const char* ta_dtype_name(int32_t dtype, size_t* length) noexcept {
  thread_local std::string name;
  if (guarded([&] { name = c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first; })) {
    name = "unknown";
  }
  *length = name.size();
  return name.data();
}

}  // namespace torcharena
