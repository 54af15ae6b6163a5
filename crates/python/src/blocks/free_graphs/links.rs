//! Works out which edges the stand-ins need, in time and space linear in the graph.

use torcharena_core::thresholds::MOST_GRAPH_SOURCES;

/// A node of the old graph.
pub(super) struct OldNode<'a> {
    pub(super) next: &'a [usize],
    pub(super) is_alive: bool,
    pub(super) has_stand_in: bool,
}

/// A node of the new graph, by the index of the old node that it is or replaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NewNode {
    Alive(usize),
    StandIn(usize),
    Junction(usize),
}

/// For each stand-in and junction, the nodes that it leads to. Each comes after all of those.
pub(super) fn plan(nodes: &[OldNode]) -> Vec<(NewNode, Vec<NewNode>)> {
    let mut plan: Vec<(NewNode, Vec<NewNode>)> = Vec::new();
    // By node: the entries of the plan that lead to it through freed nodes alone.
    let mut sources: Vec<Vec<usize>> = vec![Vec::new(); nodes.len()];
    for index in oldest_first(nodes).into_iter().rev() {
        let (node, mut from) = (&nodes[index], std::mem::take(&mut sources[index]));
        from.sort_unstable();
        from.dedup();
        let needs_junction = !node.is_alive && from.len() > MOST_GRAPH_SOURCES;
        if node.has_stand_in || needs_junction {
            let new =
                if node.has_stand_in { NewNode::StandIn(index) } else { NewNode::Junction(index) };
            from.iter().for_each(|&source| plan[source].1.push(new));
            from = vec![plan.len()];
            plan.push((new, Vec::new()));
        }
        if node.is_alive {
            from.iter().for_each(|&source| plan[source].1.push(NewNode::Alive(index)));
        } else {
            node.next.iter().for_each(|&next| sources[next].extend(&from));
        }
    }
    plan.reverse();
    plan
}

/// Each node after all that it leads to.
fn oldest_first(nodes: &[OldNode]) -> Vec<usize> {
    let (mut order, mut seen) = (Vec::new(), vec![false; nodes.len()]);
    let mut work: Vec<_> = (0..nodes.len()).map(|node| (node, false)).collect();
    while let Some((node, is_done)) = work.pop() {
        if is_done {
            order.push(node);
        } else if !std::mem::replace(&mut seen[node], true) {
            work.push((node, true));
            work.extend(nodes[node].next.iter().map(|&next| (next, false)));
        }
    }
    order
}
