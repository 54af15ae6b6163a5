pub(crate) mod saved;
pub(crate) mod search;
pub(crate) mod training;
