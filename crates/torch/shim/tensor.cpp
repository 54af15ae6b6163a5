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
  const void* data;
};

namespace {

void read_storage(const c10::Storage& storage, Facts& facts) {
  c10::StorageImpl* bytes = storage.unsafeGetStorageImpl();
  const c10::DataPtr& data = bytes->_mutable_data_ptr_no_checks();
  facts.storage = bytes;
  facts.data = data.get();
  facts.storage_users = storage.use_count();
  facts.resizable = bytes->resizable();
  if (data.get_deleter() == &free_block) facts.block = data.get_context();
  if (data.device().is_cuda()) {
    facts.gpu = data.device().index() + 1;
    facts.block = data.get();
  }
  if (data && !bytes->sym_nbytes().is_heap_allocated()) facts.storage_bytes = bytes->nbytes();
}

}  // namespace

TA_API Facts ta_storage_facts(const c10::Storage* storage) noexcept {
  if (!*storage) return {};
  Facts facts{};
  facts.is_on_cpu = storage->device_type() == c10::kCPU;
  guarded([&] { read_storage(*storage, facts); });
  return facts;
}

TA_API Facts ta_tensor_facts(const at::Tensor* tensor) noexcept {
  Facts facts{};
  guarded([&] {
    if (!tensor->defined()) return;
    c10::TensorImpl* impl = tensor->unsafeGetTensorImpl();
    facts.id = impl;
    facts.is_on_cpu = impl->key_set().has_backend(c10::BackendComponent::CPUBit);
    facts.users = tensor->use_count();
    facts.python_object = impl->pyobj_slot()->load_pyobj();
    facts.dtype = static_cast<int32_t>(tensor->scalar_type());
    facts.element_bytes = impl->dtype().itemsize();
    if (const c10::Storage& storage = impl->unsafe_storage()) read_storage(storage, facts);
    if (const auto* meta = autograd::impl::get_autograd_meta(*tensor)) {
      facts.requires_grad = !is_tombstone(*tensor) && meta->requires_grad();
      facts.node = meta->grad_fn_.get();
      if (meta->grad_.defined()) facts.grad = &meta->grad_;
      const auto* view = autograd::impl::get_view_autograd_meta(*tensor);
      if (view && view->has_bw_view()) facts.base = &view->get_backward_view().base_;
    }
    if (!impl->is_nested() && !impl->has_symbolic_sizes_strides()) {
      facts.sizes = impl->sizes_default().data();
      facts.rank = impl->sizes_default().size();
    }
  });
  return facts;
}

TA_API bool ta_is_grad_enabled() noexcept { return c10::GradMode::is_enabled(); }

TA_API const char* ta_dtype_name(int32_t dtype) noexcept {
  thread_local std::string name;
  const auto look_up = [&] { name = c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first; };
  return guarded(look_up) ? "unknown" : name.c_str();
}

}  // namespace torcharena
