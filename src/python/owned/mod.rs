pub(crate) mod handle;
pub(crate) mod payload;
pub(crate) mod threads;
