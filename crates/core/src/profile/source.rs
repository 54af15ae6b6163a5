//! Where a block came from, and what it is for.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use derive_more::Deref;
use rustc_hash::FxBuildHasher;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Default)]
pub struct Source {
    pub place: Option<Place>,
    /// The innermost line of a library other than torch, if `place` is only the call of that.
    pub library_place: Option<Place>,
    pub module: Option<ModuleName>,
    pub role: Role,
}

/// Where two apply, the later wins: autograd saves weights too, and they stay parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub enum Role {
    #[default]
    Other,
    Gradient,
    Optimizer,
    Activation,
    /// A module's buffer, such as a running mean.
    Buffer,
    Parameter,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Other | Self::Buffer => "other",
            Self::Gradient => "gradient",
            Self::Optimizer => "optimizer",
            Self::Activation => "activation",
            Self::Parameter => "parameter",
        }
    }
}

/// A source line that any thread may make, copy and drop.
#[derive(Debug, Clone, PartialEq, Eq, Deref)]
#[deref(forward)]
pub struct Place(Arc<Location>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub file: Arc<str>,
    pub number: u32,
    pub function: Arc<str>,
    /// Of the other three, since each allocation looks its place up.
    hash: u64,
}

impl Place {
    pub fn new(file: Arc<str>, number: u32, function: Arc<str>) -> Self {
        let hash = FxBuildHasher.hash_one((&file, number, &function));
        Self(Arc::new(Location { file, number, function, hash }))
    }
}

impl Hash for Place {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.number)
    }
}

/// Stands for one module. The allocator cannot look its name up, so that may come later, or never.
#[derive(Debug, Clone, Default)]
pub struct ModuleName(Arc<OnceLock<Arc<str>>>);

impl ModuleName {
    pub fn new(name: &str) -> Self {
        Self(Arc::new(Arc::<str>::from(name).into()))
    }

    /// Only the first call counts.
    pub fn set_like(&self, other: &Self) {
        if let Some(name) = other.0.get() {
            self.0.get_or_init(|| name.clone());
        }
    }

    /// A module that is inside no other has none.
    pub fn get(&self) -> Option<&str> {
        self.0.get().map(|name| &**name).filter(|name| !name.is_empty())
    }
}

impl PartialEq for ModuleName {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ModuleName {}

impl Hash for ModuleName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}
