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

namespace {

struct FreedGraph final : Node {
  FreedGraph(Raise raise, const void* subject) : raise_(raise), subject_(subject) {}
  std::string name() const override { return "FreedGraph"; }
  autograd::variable_list apply(autograd::variable_list&&) override {
    throw_python_error(raise_, subject_);
  }

 private:
  Raise raise_;
  const void* subject_;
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
  c10::weak_intrusive_ptr<Node> node;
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

extern "C" {

uint64_t ta_next_sequence() noexcept { return at::sequence_number::peek(); }

// `grad_fn()` brings a view's history up to date with its base's.
Edge* ta_edge_of(const at::Tensor* tensor) noexcept {
  return or_null([&] {
    const auto& node = tensor->grad_fn();
    return boxed(Edge(node, tensor->output_nr()));
  });
}

Edge* ta_edge_freed(const at::Tensor* tensor, Raise raise, const void* subject) noexcept {
  return or_null([&] {
    auto node = c10::make_intrusive<FreedGraph>(raise, subject);
    const uint32_t input = node->add_input_metadata(*tensor);
    return boxed(Edge(std::move(node), input));
  });
}

Edge* ta_edge_next(const Edge* edge, size_t index) noexcept {
  return or_null([&] { return boxed(edge->function->next_edges().at(index)); });
}

void ta_edge_facts(const Edge* edge, NodeFacts* facts) noexcept {
  Node* node = edge->function.get();
  *facts = {node, node->sequence_nr(), node->num_outputs(),
            dynamic_cast<autograd::AccumulateGrad*>(node) != nullptr,
            dynamic_cast<FreedGraph*>(node) != nullptr};
}

const char* ta_edge_link(const Edge* from, const Edge* to) noexcept {
  return guarded([&] { from->function->add_next_edge(*to); });
}

const char* ta_edge_attach(const Edge* edge, const at::Tensor* tensor) noexcept {
  return guarded([&] { autograd::impl::set_gradient_edge(*tensor, *edge); });
}

void ta_edge_drop(Edge* edge) noexcept { delete edge; }

WeakEdge* ta_edge_downgrade(const Edge* edge) noexcept {
  auto* weak = new WeakEdge{c10::weak_intrusive_ptr<Node>(edge->function), edge->input_nr, {}};
  if (auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(edge->function.get())) {
    weak->leaf.emplace(leaf->variable.getIntrusivePtr());
  }
  return weak;
}

Edge* ta_weak_edge_upgrade(const WeakEdge* weak) noexcept {
  return or_null([&]() -> Edge* {
    if (auto node = weak->node.lock()) return boxed(Edge(std::move(node), weak->input));
    if (!weak->leaf) return nullptr;
    auto leaf = weak->leaf->lock();
    return leaf ? boxed(autograd::impl::gradient_edge(at::Tensor(std::move(leaf)))) : nullptr;
  });
}

void ta_weak_edge_drop(WeakEdge* weak) noexcept { delete weak; }

WeakTensor* ta_tensor_downgrade(const at::Tensor* tensor) noexcept {
  return new WeakTensor(tensor->getIntrusivePtr());
}

at::Tensor* ta_weak_tensor_upgrade(const WeakTensor* weak) noexcept {
  auto impl = weak->lock();
  return impl ? new at::Tensor(std::move(impl)) : nullptr;
}

void ta_weak_tensor_drop(WeakTensor* weak) noexcept { delete weak; }

}  // extern "C"
}  // namespace torcharena
