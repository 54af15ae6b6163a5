// Handles on the autograd graph, and the node that stands where a part of it was freed.
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/variable.h>

#include "raise.h"
#include "shim.h"

namespace torcharena {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

#if TORCH_SINCE(2, 13)
using WeakNode = c10::weak_intrusive_ptr<Node>;
#else
using WeakNode = std::weak_ptr<Node>;
#endif

namespace {

using Subject = std::unique_ptr<const void, void (*)(const void*)>;

struct FreedGraph final : Node {
  // It takes the gradients that `original` takes.
  FreedGraph(const Node& original, bool is_junction, Raise raise, Subject subject)
      : is_junction(is_junction), raise_(raise), subject_(std::move(subject)) {
    for (uint32_t input = 0; input < original.num_inputs(); ++input) {
      // It has constant members, so it can be copied but not assigned.
      auto* metadata = &mutable_input_metadata(add_input_metadata(undefined_input{}));
      std::destroy_at(metadata);
      std::construct_at(metadata, original.input_metadata(input));
    }
    topological_nr_ = original.topological_nr();
  }

  std::string name() const override { return "FreedGraph"; }

  autograd::variable_list apply(autograd::variable_list&&) override {
    throw_python_error(raise_, subject_.get());
  }

  // Unlike `add_next_edge`, this works once other nodes lead here. The engine needs only that no
  // node has a lower number than one behind it.
  void link(const Edge& next) {
    topological_nr_ = std::max(topological_nr_, next.function->topological_nr());
    next_edges_.push_back(next);
  }

  const bool is_junction;

 private:
  Raise raise_;
  Subject subject_;
};

template <typename Make>
auto or_null(Make&& make) noexcept {
  decltype(make()) made = nullptr;
  guarded([&] { made = make(); });
  return made;
}

Edge* boxed(Edge edge) { return edge.is_valid() ? new Edge(std::move(edge)) : nullptr; }

}  // namespace

// A leaf's node comes and goes with the graphs that use it, so the leaf itself is remembered.
struct WeakEdge {
  WeakNode node;
  uint32_t input;
  std::optional<WeakTensor> leaf;
};

// Mirrors `NodeFacts` in graph.rs.
struct NodeFacts {
  const void* id;
  uint64_t sequence;
  size_t edges;
  const void* leaf;
  bool is_freed;
  bool is_junction;
  bool is_from_this_thread;
};

TA_API uint64_t ta_next_sequence() noexcept { return at::sequence_number::peek(); }

TA_API Edge* ta_edge_for_gradient(const at::Tensor* tensor) noexcept {
  return or_null([&] { return boxed(autograd::impl::gradient_edge(*tensor)); });
}

// Unlike `grad_fn()`, this leaves a view's history as it is, and waits for no lock.
TA_API Edge* ta_edge_as_it_stands(const at::Tensor* tensor) noexcept {
  return or_null([&]() -> Edge* {
    const auto* meta = autograd::impl::get_autograd_meta(*tensor);
    if (!meta) return nullptr;
    const std::unique_lock lock(meta->mutex_, std::try_to_lock);
    // On a device that passes.cpp has no kernel for, `detach_` may be freeing the node.
    Node* node = lock && meta->grad_fn_.use_count() > 0 ? meta->grad_fn_.get() : nullptr;
    return node ? boxed(Edge(node->getptr(), meta->output_nr_)) : nullptr;
  });
}

TA_API Edge* ta_edge_freed(const Edge* original, bool is_junction, Raise raise, const void* pointer,
                           void (*forget)(const void*)) noexcept {
  Subject subject(pointer, forget);
  return or_null([&] {
    const Node& like = *original->function;
#if TORCH_SINCE(2, 13)
    auto node = c10::make_intrusive<FreedGraph>(like, is_junction, raise, std::move(subject));
#else
    // `deleteNode` lets go of a long chain without recursing.
    std::shared_ptr<FreedGraph> node(new FreedGraph(like, is_junction, raise, std::move(subject)),
                                     autograd::deleteNode);
#endif
    return boxed(Edge(std::move(node), original->input_nr));
  });
}

TA_API Edge* ta_edge_clone(const Edge* edge) noexcept { return new Edge(*edge); }

TA_API Edge* ta_edge_next(const Edge* edge, size_t index) noexcept {
  return or_null([&] { return boxed(edge->function->next_edges().at(index)); });
}

TA_API NodeFacts ta_edge_facts(const Edge* edge) noexcept {
  Node* node = edge->function.get();
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node);
  const auto* freed = dynamic_cast<FreedGraph*>(node);
  return {node,
          node->sequence_nr(),
          node->num_outputs(),
          leaf ? leaf->variable.unsafeGetTensorImpl() : nullptr,
          freed != nullptr,
          freed && freed->is_junction,
          node->thread_id() == at::RecordFunction::currentThreadId()};
}

TA_API PyObject* ta_edge_to_python(const Edge* edge) noexcept {
  HANDLE_TH_ERRORS
  return autograd::functionToPyObject(edge->function);
  END_HANDLE_TH_ERRORS
}

TA_API const char* ta_edge_link(const Edge* from, const Edge* to) noexcept {
  return guarded([&] { dynamic_cast<FreedGraph&>(*from->function).link(*to); });
}

// The tensor goes on being the same output, of another node.
TA_API const char* ta_edge_attach(const Edge* edge, const at::Tensor* tensor) noexcept {
  return guarded([&] {
    autograd::impl::set_gradient_edge(*tensor, Edge(edge->function, tensor->output_nr()));
  });
}

// The hooks that were registered on a tensor are kept by its node.
TA_API const char* ta_edge_move_tensor_hooks(const Edge* from, const Edge* to) noexcept {
  return guarded([&] {
    auto& hooks = from->function->tensor_pre_hooks();
    for (auto& hook : hooks) to->function->add_tensor_pre_hook(std::move(hook));
    hooks.clear();
    to->function->retains_grad_hooks().merge(from->function->retains_grad_hooks());
  });
}

TA_API void ta_edge_drop(Edge* edge) noexcept { delete edge; }

TA_API WeakEdge* ta_edge_downgrade(const Edge* edge) noexcept {
  auto* weak = new WeakEdge{WeakNode(edge->function), edge->input_nr, {}};
  if (auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(edge->function.get())) {
    weak->leaf.emplace(leaf->variable.getIntrusivePtr());
  }
  return weak;
}

TA_API Edge* ta_weak_edge_upgrade(const WeakEdge* weak) noexcept {
  return or_null([&]() -> Edge* {
    if (auto node = weak->node.lock()) return boxed(Edge(std::move(node), weak->input));
    if (!weak->leaf) return nullptr;
    auto leaf = weak->leaf->lock();
    return leaf ? boxed(autograd::impl::gradient_edge(at::Tensor(std::move(leaf)))) : nullptr;
  });
}

TA_API void ta_weak_edge_drop(WeakEdge* weak) noexcept { delete weak; }

TA_API WeakTensor* ta_tensor_downgrade(const at::Tensor* tensor) noexcept {
  return new WeakTensor(tensor->getIntrusivePtr());
}

TA_API at::Tensor* ta_weak_tensor_upgrade(const WeakTensor* weak) noexcept {
  auto impl = weak->lock();
  return impl ? new at::Tensor(std::move(impl)) : nullptr;
}

TA_API void ta_weak_tensor_drop(WeakTensor* weak) noexcept { delete weak; }

TA_API void ta_tensor_drop(at::Tensor* tensor) noexcept { delete tensor; }

}  // namespace torcharena
