pub(crate) mod arena;
pub(crate) mod births;
pub(crate) mod current;
pub(crate) mod hooks;
pub(crate) mod refusal;
