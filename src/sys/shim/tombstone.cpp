// What a released Python tensor holds in place of its TensorImpl.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pyobject_preservation.h>
#include <torch/library.h>

#include "raise.h"
#include "shim.h"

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

// No real tensor has this key, and it outranks autograd and every backend. Some operators, such as
// the one behind `x.data = released`, would otherwise copy fields without calling a method below.
constexpr auto kTombstoneKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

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

  using Impl = c10::intrusive_ptr<TensorImpl>;
  using Version = c10::VariableVersion;

  c10::IntArrayRef sizes_custom() const override { fail(); }
  c10::IntArrayRef strides_custom() const override { fail(); }
  int64_t numel_custom() const override { fail(); }
  int64_t dim_custom() const override { fail(); }
  int64_t storage_offset_custom() const override { fail(); }
  c10::SymIntArrayRef sym_sizes_custom() const override { fail(); }
  c10::SymIntArrayRef sym_strides_custom() const override { fail(); }
  c10::SymInt sym_numel_custom() const override { fail(); }
  c10::SymInt sym_storage_offset_custom() const override { fail(); }
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat) const override { fail(); }
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override { fail(); }
  bool is_strides_like_custom(at::MemoryFormat) const override { fail(); }
  c10::Device device_custom() const override { fail(); }
  c10::Layout layout_custom() const override { fail(); }
  const c10::Storage& storage() const override { fail(); }
  Impl shallow_copy_and_detach(const Version&, bool) const override { fail(); }
  Impl shallow_copy_and_detach(Version&&, bool) const override { fail(); }
  void shallow_copy_from(const Impl&) override { fail(); }
  const char* tensorimpl_type_name() const override { return "a released tensor"; }

 private:
  Raise raise_;
  c10::Storage pinned_;
};

void refuse_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto touch = [](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().key_set().has(kTombstoneKey)) value.toTensor().dim();
  };
  for (const c10::IValue& value : *stack) {
    touch(value);
    if (value.isList()) std::ranges::for_each(value.toListRef(), touch);
  }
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
// tombstone. The caller holds the GIL and a reference to each.
TA_API const char* ta_entomb(THPVariable* object, THPVariable* successor, Raise raise,
                                 bool pin_storage) noexcept {
  new (&successor->cdata) at::Tensor();
  return guarded([&] {
    register_refusal();
    c10::TensorImpl* impl = object->cdata.unsafeGetTensorImpl();
    // A tombstone made in inference mode would have no version counter.
    c10::InferenceMode ordinary(false);
    auto tombstone = c10::make_intrusive<Tombstone>(
        impl->dtype(), raise, pin_storage ? impl->unsafe_storage() : c10::Storage());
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
    successor->cdata = std::exchange(object->cdata, at::Tensor(std::move(tombstone)));
    std::swap(successor->backward_hooks, object->backward_hooks);
    std::swap(successor->post_accumulate_grad_hooks, object->post_accumulate_grad_hooks);
    if (impl->pyobj_slot()->load_pyobj() != (PyObject*)object) return;
    impl->pyobj_slot()->store_pyobj((PyObject*)successor);
    Py_INCREF(successor);
    Py_DECREF(object);
  });
}

}  // namespace torcharena
