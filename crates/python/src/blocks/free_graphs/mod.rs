//! `free_graphs=True`: frees the graph behind survivors, and keeps every backward pass honest.
//!
//! Each survivor is pointed at a stand-in node that raises, and the old graph is let go. Then we
//! see what is still alive. The engine skips nodes that lead to no requested input, so each
//! stand-in gets edges to all that remains of what lay behind it. It may use `reach`, `host` and
//! `cpython`.

mod cuts;
mod links;
mod map;

pub(super) use cuts::Cuts;
