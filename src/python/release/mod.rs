pub(crate) mod failures;
pub(crate) mod in_use;
pub(crate) mod tombstone;
