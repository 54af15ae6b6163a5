// Carries a value of Rust's to autograd's threads, in the thread state that torch copies there.
#include <c10/util/ThreadLocalDebugInfo.h>

#include "shim.h"

namespace torcharena {
namespace {

// The kinds are an enum with spare values at first, and later a class that anyone may extend.
template <typename Kind = c10::DebugInfoKind>
Kind loan_kind() {
  static constexpr std::string_view name = "torcharena";
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>(0xA7);
  } else {
    return Kind(&name);
  }
}

struct Loan final : c10::DebugInfoBase {
  Loan(const void* value, void (*drop)(const void*)) : value(value, drop) {}
  std::unique_ptr<const void, void (*)(const void*)> value;
};

}  // namespace

// `drop` runs, on any thread, once the loan has ended and no copy of the thread state remains.
TA_API c10::DebugInfoGuard* ta_begin_loan(const void* value, void (*drop)(const void*)) noexcept {
  c10::DebugInfoGuard* guard = nullptr;
  guarded([&] { guard = new c10::DebugInfoGuard(loan_kind(), std::make_shared<Loan>(value, drop)); });
  return guard;
}

TA_API void ta_end_loan(c10::DebugInfoGuard* guard) noexcept { delete guard; }

TA_API const void* ta_current_loan() noexcept {
  const auto* loan = static_cast<const Loan*>(c10::ThreadLocalDebugInfo::get(loan_kind()));
  return loan ? loan->value.get() : nullptr;
}

}  // namespace torcharena
