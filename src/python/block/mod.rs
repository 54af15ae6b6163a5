pub(crate) mod exit;
pub(crate) mod free_graphs;
pub(crate) mod locals;
pub(crate) mod statement;
