// Holds the tensors that autograd saves in an arena with `spill`, so that their storages can move.
//
// Rust redirects libtorch's calls of five functions to the ones here. Each does what the original
// does, except with a tensor that Rust wants. For that one, autograd gets hooks that hold a private
// copy of the tensor, sharing its storage and its version. So once the program has let go of the
// original, every way to the storage leads through those hooks.
//
// Torch's own default hooks would not do. They apply to every tensor, parameters included, so that
// backward never gets the object that was saved. They also displace the user's, and `torch.func`
// refuses them.
#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "original.h"
#include "private_copy.h"
#include "spill_storage.cpp"

namespace torcharena {

enum class Access { use, peek };

// Mirrors `Callbacks` in spill/mod.rs.
struct SpillCallbacks {
  const std::atomic<size_t>* open_arenas;
  bool (*wants)(const at::Tensor* tensor);
  // Takes over `movable`. It may return null.
  void* (*claim)(const at::Tensor* tensor, Movable* movable);
  // Runs `work` once the bytes are in place. Otherwise it gives a reason, or null if that is memory.
  const char* (*with_bytes)(void* claim, bool is_peek, void (*work)(void*), void* state);
  void (*note_use)(void* claim);
  void (*unclaim)(void* claim);
  // Python's stable ABI cannot tell.
  bool (*holds_gil)();
};

// Mirrors `Redirection` in spill/mod.rs.
struct Redirection {
  const char* symbol_prefix;
  void* function;
};

namespace {

using torch::autograd::SavedVariable;
using NodePointer = decltype(torch::autograd::Edge::function);
using HooksPointer = std::unique_ptr<torch::autograd::SavedVariableHooks>;

SpillCallbacks spilling;
thread_local bool is_peeking;

// Access is not checked in an explicit instantiation, which is how private members are reached here.
template <auto Data, auto Hooks, auto IsOriginal, auto SaveMetadata>
struct Opened {
  friend at::Tensor& data_of(SavedVariable& saved) { return saved.*Data; }
  friend HooksPointer& hooks_of(SavedVariable& saved) { return saved.*Hooks; }
  friend bool& is_original(SavedVariable& saved) { return saved.*IsOriginal; }
  friend void save_metadata(SavedVariable& saved) { (saved.*SaveMetadata)(saved.*Data); }
};

template struct Opened<&SavedVariable::data_, &SavedVariable::hooks_,
                       &SavedVariable::saved_original_, &SavedVariable::save_metadata>;
at::Tensor& data_of(SavedVariable&);
HooksPointer& hooks_of(SavedVariable&);
bool& is_original(SavedVariable&);
void save_metadata(SavedVariable&);

// These stand in for pybind11, which is not confined to Python's stable ABI.
void checked(bool has_succeeded) {
  if (has_succeeded) return;
  PyErr_Clear();
  TORCH_CHECK(false, "spill=True could not get the Python object of a saved tensor");
}

c10::SafePyObject owned(PyObject* object) {
  checked(object);
  return c10::SafePyObject(object, getPyInterpreter());
}

std::string operator_name(const auto& node) {
  if constexpr (requires { node.forward_op_name(); }) return node.forward_op_name();
  return node.name();
}

class Held final : public torch::autograd::SavedVariableHooks {
 public:
  // Null if the tensor must stay as autograd has it.
  static std::unique_ptr<Held> make(const at::Tensor& tensor, bool is_original, bool is_inplace_on_view) {
    std::unique_ptr<Held> held(new Held(tensor));
    if (is_inplace_on_view) held->node_ = nullptr;
    const at::Tensor* inner = innermost(held->copy_);
    // Even a weak reference to a wrapper of `torch.func` would keep what it wraps.
    const bool is_plain = inner == &held->copy_;
    if (is_original && is_plain && !held->remember_original(tensor)) return nullptr;
    held->claim_ = spilling.claim(inner, new Movable(inner->storage().unsafeGetStorageImpl()));
    return held->claim_ ? std::move(held) : nullptr;
  }

  static Held* in(const SavedVariable& saved) {
    auto* hooks = hooks_of(const_cast<SavedVariable&>(saved)).get();
    return hooks && typeid(*hooks) == typeid(Held) ? static_cast<Held*>(hooks) : nullptr;
  }

  ~Held() override {
    if (claim_) spilling.unclaim(claim_);
  }

  // What autograd would return: the very tensor that it was given. Undefined if that has gone.
  at::Tensor original() const {
    if (!original_) return {};
    std::optional<pybind11::gil_scoped_acquire> gil;
    if (attributes_) gil.emplace();
    auto impl = original_->tensor.lock();
    at::Tensor tensor = impl ? at::Tensor(std::move(impl)) : at::Tensor();
    if (!tensor.defined() || tensor.grad_fn().get() != node_) return {};
    check_version();
    spilling.note_use(claim_);
    return tensor;
  }

  at::Tensor copy(Access access) const {
    struct State {
      const at::Tensor& from;
      at::Tensor to;
      std::exception_ptr failure;
    } state{copy_};
    const auto work = [](void* pointer) noexcept {
      auto& state = *static_cast<State*>(pointer);
      try {
        state.to = private_copy(state.from);
      } catch (...) {
        state.failure = std::current_exception();
      }
    };
    const char* lost = spilling.with_bytes(claim_, access == Access::peek, work, &state);
    const auto no_memory = std::exchange(allocation_failure, nullptr);
    TORCH_CHECK(!lost, lost);
    if (state.failure) std::rethrow_exception(state.failure);
    if (!state.to.defined() && access == Access::use) std::rethrow_exception(no_memory);
    return std::move(state.to);
  }

  void restore_object(const at::Tensor& tensor) const {
    if (!attributes_) return;
    const pybind11::gil_scoped_acquire gil;
    if (original_->tensor.expired()) Original::revive(original_, tensor);
    PyObject* attributes = attributes_->ptr(getPyInterpreter());
    if (PyDict_Size(attributes) == 0) return;
    const c10::SafePyObject object = owned(THPVariable_Wrap(tensor));
    checked(PyObject_GenericSetDict(object.ptr(getPyInterpreter()), attributes, nullptr) == 0);
  }

  void call_pack_hook(const at::Tensor&) override {}

  at::Tensor call_unpack_hook() override {
    check_version();
    return copy(Access::use);
  }

  // For compiled autograd and `_raw_saved_*.data`, which want a Python function and its argument.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    at::Tensor tensor = is_peeking ? copy(Access::peek) : original();
    if (!is_peeking && !tensor.defined()) tensor = const_cast<Held*>(this)->call_unpack_hook();
    const pybind11::gil_scoped_acquire gil;
    const c10::SafePyObject torch = owned(PyImport_ImportModule("torch"));
    return std::pair(owned(PyObject_GetAttrString(torch.ptr(getPyInterpreter()), "detach")),
                     owned(THPVariable_Wrap(tensor)));
  }

 private:
  explicit Held(const at::Tensor& tensor)
      : copy_(private_copy(tensor)),
        version_(tensor._version()),
        output_(tensor.output_nr()),
        node_(tensor.grad_fn().get()) {}

  // A Python function's backward gets the object that it saved, and may rely on more than its value.
  // Only such a function saves with the GIL held.
  bool remember_original(const at::Tensor& tensor) {
    PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
    if (object && spilling.holds_gil()) {
      const pybind11::gil_scoped_acquire gil;
      if (Py_TYPE(object) != reinterpret_cast<PyTypeObject*>(THPVariableClass)) return false;
      const c10::SafePyObject weak = owned(PyObject_GetAttrString(object, "__weakref__"));
      if (weak.ptr(getPyInterpreter()) != Py_None) return false;
      attributes_.emplace(owned(PyObject_GetAttrString(object, "__dict__")));
    }
    original_ = attributes_ ? Original::shared_within_node(tensor) : Original::of(tensor);
    return true;
  }

  // Autograd skips this where there are hooks. The words are its own, since programs search for them.
  void check_version() const {
    const auto version = copy_._version();
    TORCH_CHECK(version == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [",
                copy_.toString(), " ", copy_.sizes(), "]",
                node_ ? c10::str(", which is output ", output_, " of ", operator_name(*node_), ",") : "",
                " is at version ", version, "; expected version ", version_,
                " instead. Hint: with torch.autograd.set_detect_anomaly(True), a warning shows the "
                "operation that saved it.");
  }

  at::Tensor copy_;
  int64_t version_;
  int64_t output_;
  // Its `grad_fn`, which owns the saved variable or is owned by it. Null for a view that was changed
  // in place, whose `grad_fn` is neither.
  const torch::autograd::Node* node_;
  std::shared_ptr<Original> original_;
  std::optional<c10::SafePyObject> attributes_;
  void* claim_ = nullptr;
};

// A tracer knows tensors by their identity, and would take a copy for a constant.
bool is_tracing() {
  using c10::impl::TorchDispatchModeKey;
  return at::SavedTensorDefaultHooks::get_tls_state().is_tracing ||
         c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

void hold_if_wanted(SavedVariable& saved, const at::Tensor& tensor, bool is_inplace_on_view) {
  const at::Tensor* inner = innermost(tensor);
  if (!inner || !spilling.wants(inner) || is_tracing()) return;
  if (!BlockStreams::is_known(inner->storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get())) {
    return;
  }
  auto held = Held::make(tensor, is_original(saved), is_inplace_on_view);
  if (!held) return;
  if (is_original(saved)) save_metadata(saved);
  is_original(saved) = false;
  hooks_of(saved) = std::move(held);
  data_of(saved).reset();
}

// The replacements. In the Itanium ABI, a method is a function whose first argument is the object.

void construct_saved(SavedVariable* saved, const at::Tensor& tensor, bool is_output,
                     bool is_inplace_on_view) {
  std::construct_at(saved, tensor, is_output, is_inplace_on_view);
  if (*spilling.open_arenas == 0 || !tensor.defined() || saved->has_hooks()) return;
  guarded([&] { hold_if_wanted(*saved, tensor, is_inplace_on_view); });
}

at::Tensor unpack_saved(const SavedVariable* saved, NodePointer saved_for) {
  const Held* held = Held::in(*saved);
  if (!held) return saved->unpack(std::move(saved_for));
  if (at::Tensor original = held->original(); original.defined()) return original;
  const c10::impl::ExcludeDispatchKeyGuard natively(c10::DispatchKey::Python);
  at::Tensor tensor = saved->unpack(std::move(saved_for));
  held->restore_object(tensor);
  return tensor;
}

void register_saved_hooks(SavedVariable* saved, HooksPointer&& hooks) {
  if (const Held* held = Held::in(*saved)) {
    data_of(*saved) = held->copy(Access::use);
    hooks_of(*saved).reset();
  }
  saved->register_hooks(std::move(hooks));
}

void set_data(const at::TensorBase* tensor, const at::TensorBase& data) {
  tensor->set_data(data);
  Original::note_change(*tensor, /*has_new_data=*/true);
}

// It follows each operator that works in place.
void bump_version(const at::Tensor& tensor) {
  torch::autograd::impl::bump_version(tensor);
  Original::note_change(tensor, /*has_new_data=*/false);
}

}  // namespace

// The constructor comes last, so that nothing is held before the others are in place.
TA_API const Redirection* ta_spill_install(const Patcher* lent,
                                           const SpillCallbacks* callbacks) noexcept {
  patcher = *lent;
  spilling = *callbacks;
  static std::once_flag once;
  std::call_once(once, [] {
    Original::survive_forks();
    BlockStreams::follow();
    Captures::follow(finish_copies);
  });
  static const Redirection five[] = {
      {"_ZNK5torch8autograd13SavedVariable6unpackE", (void*)unpack_saved},
      {"_ZN5torch8autograd13SavedVariable14register_hooksE", (void*)register_saved_hooks},
      {"_ZNK2at10TensorBase8set_dataERKS0_", (void*)set_data},
      {"_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", (void*)bump_version},
      {"_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb", (void*)construct_saved}};
  return five;
}

TA_API bool ta_spill_set_peeking(bool peeking) noexcept { return std::exchange(is_peeking, peeking); }

}  // namespace torcharena
