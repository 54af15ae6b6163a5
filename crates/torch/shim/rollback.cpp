// Puts back what an operator had written when a later allocation of its own was refused.
//
// A sparse tensor is several dense ones, which torch changes one at a time. Half changed, its indices
// lead outside its memory.
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "refusal.h"
#include "shim.h"

namespace torcharena {
namespace rollback {
namespace {

using c10::DispatchKey;

bool (*rust_is_limited)();
// The outermost operator's backup serves those that it calls.
thread_local bool has_backup;

bool is_sparse(const at::Tensor& tensor) { return tensor.is_sparse() || tensor.is_sparse_csr(); }

class Backup {
 public:
  explicit Backup(const at::Tensor& tensor) : tensor_(tensor), sizes_(tensor.sizes()) {
    if (tensor.is_sparse()) {
      parts_ = {coordinate()->indices(), coordinate()->values()};
      is_coalesced_ = coordinate()->coalesced();
    } else if (tensor.is_sparse_csr()) {
      parts_ = {compressed()->compressed_indices(), compressed()->plain_indices(),
                compressed()->values()};
    } else {
      parts_ = {tensor};
    }
    for (const auto& part : parts_) copies_.push_back(part.clone());
  }

  // Storages only grow, so this allocates nothing.
  void restore() const {
    for (size_t index = 0; index < parts_.size(); ++index) {
      parts_[index].resize_(copies_[index].sizes()).copy_(copies_[index]);
    }
    if (tensor_.is_sparse()) {
      coordinate()->raw_resize_(parts_[0].size(0), parts_[1].dim() - 1, sizes_);
      coordinate()->set_indices_and_values_unsafe(parts_[0], parts_[1]);
      coordinate()->set_coalesced(is_coalesced_);
    } else if (tensor_.is_sparse_csr()) {
      compressed()->set_member_tensors(parts_[0], parts_[1], parts_[2], c10::IntArrayRef(sizes_));
    }
  }

 private:
  at::SparseTensorImpl* coordinate() const {
    return static_cast<at::SparseTensorImpl*>(tensor_.unsafeGetTensorImpl());
  }

  at::SparseCsrTensorImpl* compressed() const {
    return static_cast<at::SparseCsrTensorImpl*>(tensor_.unsafeGetTensorImpl());
  }

  at::Tensor tensor_;
  at::DimVector sizes_;
  bool is_coalesced_ = false;
  std::vector<at::Tensor> parts_, copies_;
};

// Whether a call with these arguments may write to the tensor, and allocate afterwards.
using IsAtRisk = bool (*)(const at::Tensor& written, c10::ArrayRef<c10::IValue> arguments);

// With no other sparse operand, torch computes the new parts first or needs no memory.
bool merges_sparse_tensors(const at::Tensor& written, c10::ArrayRef<c10::IValue> arguments) {
  const auto is_sparse_tensor = [](const auto& it) { return it.isTensor() && is_sparse(it.toTensor()); };
  return is_sparse(written) && std::ranges::count_if(arguments, is_sparse_tensor) > 1;
}

// It adds first, and only then makes room for the counts.
bool takes_a_mean(const at::Tensor&, c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(
      arguments, [](const auto& it) { return it.isString() && it.toStringView() == "mean"; });
}

struct Kernel final : c10::OperatorKernel {
  Kernel(c10::SafeKernelFunction stock, size_t written, IsAtRisk is_at_risk)
      : stock(std::move(stock)), written(written), is_at_risk(is_at_risk) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const at::Tensor& tensor = arguments[written].toTensor();
    if (has_backup || !is_at_risk(tensor, arguments) || !rust_is_limited()) {
      return stock.callBoxed(op, keys, stack);
    }
    has_backup = true;
    const auto reset = c10::make_scope_exit([] { has_backup = false; });
    const Backup backup = [&] {
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      return Backup(tensor);
    }();
    try {
      stock.callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {
      const bool is_refusal = dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
                              dynamic_cast<const CopyError*>(&error);
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      if (is_refusal) guarded([&] { backup.restore(); });
      throw;
    }
  }

  c10::SafeKernelFunction stock;
  size_t written;
  IsAtRisk is_at_risk;
};

void wrap(torch::Library& library, const c10::OperatorName& name, DispatchKey key, IsAtRisk risk) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(key)) return;
  const auto& arguments = op->schema().arguments();
  const auto written = std::ranges::find_if(arguments, [](const c10::Argument& it) {
    return it.alias_info() && it.alias_info()->isWrite() && it.type()->cast<c10::TensorType>();
  });
  if (written == arguments.end()) return;
  auto kernel = std::make_unique<Kernel>(op->getComputedKernelForDispatchKey(key),
                                         written - arguments.begin(), risk);
  library.impl(c10::toString(name).c_str(),
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace rollback

// Call it once. Null, or the part of torch that could not be patched.
TA_API const char* ta_install_rollback(bool (*is_limited)()) noexcept {
  using namespace rollback;
  rust_is_limited = is_limited;
  const bool has_failed = guarded([] {
    // Never destroyed, since that would take the kernels away.
    [[gnu::used]] static auto* const library =
        new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "torcharena", 0);
    Silence silence;  // torch warns of each kernel that takes another's place
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
      for (const auto key : {DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU,
                             DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA}) {
        wrap(*library, name, key, merges_sparse_tensors);
      }
    }
    for (const auto key : {DispatchKey::CPU, DispatchKey::CUDA}) {
      wrap(*library, {"aten::scatter_reduce_", "two"}, key, takes_a_mean);
      wrap(*library, {"aten::index_reduce_", ""}, key, takes_a_mean);
    }
  });
  return has_failed ? "sparse kernels" : nullptr;
}

}  // namespace torcharena
