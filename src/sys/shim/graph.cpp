// Handles on the autograd graph, and the node that stands where a part of it was freed.
#include <torch/csrc/autograd/functions/accumulate_grad.h>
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
  FreedGraph(Raise raise, Subject subject) : raise_(raise), subject_(std::move(subject)) {}
  std::string name() const override { return "FreedGraph"; }
  autograd::variable_list apply(autograd::variable_list&&) override {
    throw_python_error(raise_, subject_.get());
  }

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
  bool is_leaf;
  bool is_freed;
};

static_assert(sizeof(NodeFacts) == 32);
ASSERT_OFFSET(NodeFacts, sequence, 8);
ASSERT_OFFSET(NodeFacts, edges, 16);
ASSERT_OFFSET(NodeFacts, is_leaf, 24);
ASSERT_OFFSET(NodeFacts, is_freed, 25);

TA_API uint64_t ta_next_sequence() noexcept { return at::sequence_number::peek(); }

// `grad_fn()` brings a view's history up to date with its base's.
TA_API Edge* ta_edge_of(const at::Tensor* tensor) noexcept {
  return or_null([&] {
    const auto& node = tensor->grad_fn();
    return boxed(Edge(node, tensor->output_nr()));
  });
}

TA_API Edge* ta_edge_freed(const at::Tensor* tensor, Raise raise, const void* pointer,
                           void (*forget)(const void*)) noexcept {
  Subject subject(pointer, forget);
  return or_null([&] {
#if TORCH_SINCE(2, 13)
    auto node = c10::make_intrusive<FreedGraph>(raise, std::move(subject));
#else
    // `deleteNode` lets go of a long chain without recursing.
    std::shared_ptr<FreedGraph> node(new FreedGraph(raise, std::move(subject)), autograd::deleteNode);
#endif
    const uint32_t input = node->add_input_metadata(*tensor);
    return boxed(Edge(std::move(node), input));
  });
}

TA_API Edge* ta_edge_next(const Edge* edge, size_t index) noexcept {
  return or_null([&] { return boxed(edge->function->next_edges().at(index)); });
}

TA_API void ta_edge_facts(const Edge* edge, NodeFacts* facts) noexcept {
  Node* node = edge->function.get();
  *facts = {node, node->sequence_nr(), node->num_outputs(),
            dynamic_cast<autograd::AccumulateGrad*>(node) != nullptr,
            dynamic_cast<FreedGraph*>(node) != nullptr};
}

TA_API const char* ta_edge_link(const Edge* from, const Edge* to) noexcept {
  return guarded([&] { from->function->add_next_edge(*to); });
}

TA_API const char* ta_edge_attach(const Edge* edge, const at::Tensor* tensor) noexcept {
  return guarded([&] { autograd::impl::set_gradient_edge(*tensor, *edge); });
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
