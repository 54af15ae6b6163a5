// Tells the pager of each operator, and of the large CPU storages among its arguments.
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <array>

#include "shim.h"

namespace torcharena {

// Mirrors `Operand` in pager/operators.rs.
struct Operand {
  void* address;
  size_t bytes;
  bool is_written;
  bool is_in_list;
  bool is_freed_here;
};

// Mirrors `Callbacks` in paging.rs.
struct PagingCallbacks {
  size_t (*smallest)();
  void (*adopt)(const Operand* operands, size_t count);
  void (*enter)(const char* name, const Operand* operands, size_t count);
  void (*leave)();
};

namespace paging {
namespace {

PagingCallbacks rust;

using Operands = c10::SmallVector<Operand, 8>;

struct Signature {
  // A view only looks at shapes, and so does a factory. Any copying is done by an operator inside it.
  bool touches_data = false;
  // A bit for each argument.
  uint64_t writes = 0;
};

Signature signature_of(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* result = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_view = result && !result->isWrite();
  Signature signature{!is_view && !schema.argumentIndexWithName("pin_memory")};
  for (size_t index = 0; index < std::min<size_t>(schema.arguments().size(), 64); ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    signature.writes |= uint64_t{alias && alias->isWrite()} << index;
  }
  return signature;
}

// Asking for a schema copies it. The cache is plain data, so it outlasts a thread's destructors.
Signature signature_of(const at::RecordFunction& call) {
  thread_local std::array<std::pair<const char*, Signature>, 2048> known;
  auto& [name, signature] = known[(reinterpret_cast<size_t>(call.name()) * 0x9e3779b97f4a7c15) >> 53];
  if (std::exchange(name, call.name()) != call.name()) {
    const auto schema = call.operator_schema();
    signature = schema ? signature_of(*schema) : Signature{};
  }
  return signature;
}

void add(Operands& operands, const c10::Storage& storage, size_t smallest, bool is_written, bool is_in_list) {
  if (!storage) return;
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  c10::DataPtr& data = impl->_mutable_data_ptr_no_checks();
  if (!data || !data.device().is_cpu() || impl->sym_nbytes().is_heap_allocated()) return;
  if (impl->nbytes() < smallest) return;
  operands.push_back({data.get(), impl->nbytes(), is_written, is_in_list, hear_of_free(data)});
}

void add(Operands& operands, const c10::IValue& value, size_t smallest, bool is_written, bool is_in_list) {
  if (value.isTensor()) {
    const c10::TensorImpl* impl = value.toTensor().unsafeGetTensorImpl();
    add(operands, impl->unsafe_storage(), smallest, is_written, is_in_list);
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) add(operands, item, smallest, is_written, true);
  }
}

// Torch destroys it as the operator ends, however that happens.
struct Running final : at::ObserverContext {
  ~Running() override { rust.leave(); }
};

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  if (call.isAsync()) return nullptr;
  const Signature signature = signature_of(call);
  const size_t smallest = rust.smallest();
  Operands operands;
  uint64_t writes = signature.writes;
  for (const c10::IValue& value : call.inputs()) {
    add(operands, value, smallest, writes & 1, false);
    writes >>= 1;
  }
  if (!signature.touches_data) {
    if (!operands.empty()) rust.adopt(operands.data(), operands.size());
    return nullptr;
  }
  rust.enter(call.name(), operands.data(), operands.size());
  return std::make_unique<Running>();
}

}  // namespace
}  // namespace paging

TA_API void ta_paging_install(const PagingCallbacks* callbacks) noexcept { paging::rust = *callbacks; }

// Watching slows every operator down. Only one thread may call this at a time.
TA_API void ta_paging_watch(bool is_wanted) noexcept {
  static std::optional<at::CallbackHandle> handle;
  guarded([&] {
    if (handle) at::removeCallback(*std::exchange(handle, std::nullopt));
    if (!is_wanted) return;
    handle = at::addGlobalCallback(
        at::RecordFunctionCallback(paging::before).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  });
}

TA_API void ta_paging_adopt(const at::Tensor* tensor) noexcept {
  paging::Operands operands;
  paging::add(operands, tensor->unsafeGetTensorImpl()->unsafe_storage(), paging::rust.smallest(), false, false);
  paging::rust.adopt(operands.data(), operands.size());
}

}  // namespace torcharena
