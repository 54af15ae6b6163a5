// What a released Python tensor holds in place of its TensorImpl.
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pyobject_preservation.h>
#include <torch/library.h>

#include "bookkeeping.h"
#include "raise.h"
#include "shim.h"
#include "tombstone.h"

#if !TORCH_SINCE(2, 13)
// These versions declare it, and make it a friend of the fields, but do not export it.
void torch::utils::PyObjectPreservation::init_fresh_nonatomic(c10::intrusive_ptr_target* target,
                                                              c10::impl::PyObjectSlot* slot,
                                                              PyObject* object) {
  slot->pyobj_.store(object, std::memory_order_relaxed);
  slot->pyobj_interpreter_.store(c10::impl::getGlobalPyInterpreter(), std::memory_order_relaxed);
  target->combined_refcount_.store(c10::detail::kHasPyObject | c10::detail::kUniqueRef,
                                   std::memory_order_relaxed);
}
#endif

namespace torcharena {
namespace {

static_assert(sizeof(at::Tensor) == sizeof(void*), "Rust finds the tensor right after the header");
static_assert(offsetof(THPVariable, cdata) == sizeof(PyObject));
static_assert(offsetof(THPStorage, cdata) == sizeof(PyObject));
static_assert(std::is_same_v<decltype(THPStorage::cdata), c10::Storage>);

using WeakImpl = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct Tombstone final : c10::TensorImpl {
  Tombstone(caffe2::TypeMeta dtype, Raise raise, c10::Storage pinned)
      : TensorImpl(c10::DispatchKeySet({c10::DispatchKey::CPU, kTombstoneKey}), dtype,
                   c10::Device(c10::kCPU)),
        raise_(raise),
        pinned_(std::move(pinned)) {
    set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
    set_custom_device(true);
    set_custom_layout(true);
    set_storage_access_should_throw();
  }

  [[noreturn]] void fail() const { throw_python_error(raise_, pyobj_slot()->load_pyobj()); }

  // Bookkeeping sees an empty tensor. It computes nothing from it, so the next real use raises.
  template <typename Answer>
  Answer fail_or_note(Answer empty) const {
    if (!is_called_for_bookkeeping()) fail();
    return empty;
  }

  using Impl = c10::intrusive_ptr<TensorImpl>;
  using Version = c10::VariableVersion;
  using SymInts = c10::SymIntArrayRef;

  c10::IntArrayRef sizes_custom() const override { return fail_or_note(sizes_default()); }
  c10::IntArrayRef strides_custom() const override { return fail_or_note(strides_default()); }
  int64_t numel_custom() const override { return fail_or_note(numel_default()); }
  int64_t dim_custom() const override { return fail_or_note(dim_default()); }
  int64_t storage_offset_custom() const override { return fail_or_note(0); }
  SymInts sym_sizes_custom() const override { return fail_or_note(sym_sizes_default()); }
  SymInts sym_strides_custom() const override { return fail_or_note(sym_strides_default()); }
  c10::SymInt sym_numel_custom() const override { return fail_or_note(sym_numel_default()); }
  c10::SymInt sym_storage_offset_custom() const override { return fail_or_note(0); }
  c10::Device device_custom() const override { return fail_or_note(device_default()); }
  c10::Layout layout_custom() const override { return fail_or_note(c10::kStrided); }
  bool has_storage() const override { return fail_or_note(false); }

  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat) const override { fail(); }
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override { fail(); }
  bool is_strides_like_custom(at::MemoryFormat) const override { fail(); }
  const c10::Storage& storage() const override { fail(); }
  Impl shallow_copy_and_detach(const Version&, bool) const override { fail(); }
  Impl shallow_copy_and_detach(Version&&, bool) const override { fail(); }
  void shallow_copy_from(const Impl&) override { fail(); }
  const char* tensorimpl_type_name() const override { return "a released tensor"; }

  // Keeps the old TensorImpl readable, though not its storage or graph. See `ta_entomb`.
  std::optional<WeakImpl> predecessor;

 private:
  Raise raise_;
  c10::Storage pinned_;
};

// Without this, native code would take a tombstone for a constant that has no gradient.
struct TombstoneAutograd final : torch::autograd::AutogradMeta {
  explicit TombstoneAutograd(const Tombstone& owner) : owner_(owner) {}

  bool requires_grad() const override { return owner_.fail_or_note(false); }
  const at::Tensor& grad() const override { owner_.fail(); }
  at::Tensor& mutable_grad() override { owner_.fail(); }
  const at::Tensor& fw_grad(uint64_t, const at::TensorBase&) const override { owner_.fail(); }
  void set_fw_grad(const at::TensorBase&, const at::TensorBase&, uint64_t, bool) override {
    owner_.fail();
  }

 private:
  const Tombstone& owner_;
};

void refuse_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  each_tensor(*stack, [](const at::Tensor& tensor) {
    if (is_tombstone(tensor)) tensor.dim();  // which raises its own error
  });
  TORCH_CHECK(false, op.schema().name(), " was given a released tensor");
}

void register_refusal() {
  // Never destroyed, since that would take the registration away. `used` keeps the pointer where
  // a leak checker can see it.
  [[gnu::used]] static auto* const registered = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kTombstoneKey, "torcharena", 0);
    return &library->fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_operator>());
  }();
}

}  // namespace

// Moves the tensor and its hooks from `object` to `successor`, which is freshly allocated, and leaves a
// tombstone. The caller holds the GIL and a reference to each. `wait_for_others` is null if no other
// thread can have used the tensor.
TA_API const char* ta_entomb(THPVariable* object, THPVariable* successor, Raise raise,
                             bool pin_storage, void (*wait_for_others)()) noexcept {
  new (&successor->cdata) at::Tensor();
  return guarded([&] {
    register_refusal();
    c10::TensorImpl* impl = object->cdata.unsafeGetTensorImpl();
    // A tombstone made in inference mode would have no version counter.
    c10::InferenceMode ordinary(false);
    auto tombstone = c10::make_intrusive<Tombstone>(
        impl->dtype(), raise, pin_storage ? impl->unsafe_storage() : c10::Storage());
    tombstone->set_autograd_meta(std::make_unique<TombstoneAutograd>(*tombstone));
    using torch::utils::PyObjectPreservation;
#if TORCH_SINCE(2, 13)
    PyObjectPreservation::init_fresh_nonatomic(*tombstone, (PyObject*)object);
#else
    PyObjectPreservation::init_fresh_nonatomic(tombstone.get(), tombstone->pyobj_slot(),
                                               (PyObject*)object);
#endif

    // A TensorImpl with other users holds one reference to its Python object, and those users come
    // and go without the GIL. With this one it holds that reference throughout.
    const at::Tensor user = object->cdata;
    // A user that has just gone may not yet have read which object to give its reference back to.
    // So where nothing could meet the successor, the TensorImpl goes on naming `object`, and stays
    // readable for as long as that lives. Otherwise that user is given time to read it.
    const bool keeps_naming_object = wait_for_others && user.use_count() == 2 &&
                                     user.weak_use_count() == 1 && !Py_TYPE(successor)->tp_finalize &&
                                     typeid(*impl) == typeid(c10::TensorImpl);
    if (keeps_naming_object) tombstone->predecessor.emplace(user.getIntrusivePtr());
    if (!keeps_naming_object && wait_for_others) wait_for_others();
    successor->cdata = std::exchange(object->cdata, at::Tensor(std::move(tombstone)));
    std::swap(successor->backward_hooks, object->backward_hooks);
    std::swap(successor->post_accumulate_grad_hooks, object->post_accumulate_grad_hooks);
    if (keeps_naming_object || impl->pyobj_slot()->load_pyobj() != (PyObject*)object) return;
    impl->pyobj_slot()->store_pyobj((PyObject*)successor);
    Py_INCREF(successor);
    Py_DECREF(object);
  });
}

}  // namespace torcharena
