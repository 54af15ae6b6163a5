// Copies a saved tensor without its bytes, through the layers that `torch.func` puts around it.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

// Two inline functions of this header clash with those of the older vmap, which autograd includes.
#define isBatchedTensor isBatchedByFunctorch
#define unsafeGetBatchedImpl unsafeGetFunctorchImpl
#include <ATen/functorch/BatchedTensorImpl.h>
#undef isBatchedTensor
#undef unsafeGetBatchedImpl

#include "shim.h"

namespace torcharena {

using at::functorch::BatchedTensorImpl;

// What a wrapper of `torch.func.grad` holds, or null. Its header needs one that torch does not ship,
// so its first member is mirrored here, for the versions in which that has been seen.
inline at::Tensor* wrapped_by(const c10::TensorImpl& impl) {
  struct Wrapper : c10::TensorImpl {
    at::Tensor value;
  };
  if (TORCH_SINCE(2, 17) || !impl.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) ||
      typeid(impl).name() != std::string_view("N2at9functorch13TensorWrapperE")) {
    return nullptr;
  }
  return &reinterpret_cast<Wrapper&>(const_cast<c10::TensorImpl&>(impl)).value;
}

// The plain tensor inside the layers that `torch.func` adds, or null if one of them cannot be copied.
inline const at::Tensor* innermost(const at::Tensor& tensor, bool is_outermost = true) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (const auto* meta = torch::autograd::impl::get_autograd_meta(tensor)) {
    // The graph holds such a leaf in any case.
    if (meta->requires_grad() && tensor.is_leaf()) return nullptr;
    if (!is_outermost && meta->fw_grad_ && !meta->fw_grad_->empty()) return nullptr;
  }
  if (const at::Tensor* value = wrapped_by(impl)) return innermost(*value, false);
  if (typeid(impl) == typeid(BatchedTensorImpl)) {
    return innermost(static_cast<const BatchedTensorImpl&>(impl).value(), false);
  }
  const bool is_plain = typeid(impl) == typeid(c10::TensorImpl) && !impl.is_python_dispatch() &&
                        !impl.has_symbolic_sizes_strides() && impl.unsafe_storage() &&
                        impl.unsafe_storage().allocator();
  return is_plain ? &tensor : nullptr;
}

inline at::Tensor copy_with_history(const at::Tensor& tensor);

// Shares no layer with `tensor`, and so is one more user of the storage.
inline at::Tensor private_copy(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (typeid(impl) == typeid(BatchedTensorImpl)) {
    const auto& batched = static_cast<const BatchedTensorImpl&>(impl);
    return at::functorch::makeBatched(copy_with_history(batched.value()), batched.bdim(),
                                      batched.level());
  }
  // Or a dispatch mode would be asked to detach it.
  const c10::impl::ExcludeDispatchKeyGuard natively(c10::DispatchKey::Python);
  auto copy = impl.shallow_copy_and_detach(impl.version_counter(), /*allow_metadata_change=*/true);
  if (at::Tensor* value = wrapped_by(*copy)) *value = copy_with_history(*value);
  return at::Tensor(std::move(copy));
}

// Autograd restores the history of the outermost layer only.
inline at::Tensor copy_with_history(const at::Tensor& tensor) {
  at::Tensor copy = private_copy(tensor);
  if (const auto& node = tensor.grad_fn()) {
    torch::autograd::impl::set_gradient_edge(copy, {node, static_cast<uint32_t>(tensor.output_nr())});
  }
  return copy;
}

}  // namespace torcharena
