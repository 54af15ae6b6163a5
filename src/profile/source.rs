//! Where a block came from, and what it is for.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxBuildHasher;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Default)]
pub(crate) struct Source {
    pub(crate) place: Option<Place>,
    pub(crate) module: Option<ModuleName>,
    pub(crate) role: Role,
}

/// Where two apply, the later wins: autograd saves weights too, and they stay parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(crate) enum Role {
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
    pub(crate) fn name(self) -> &'static str {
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
#[derive(Debug, Clone, Eq)]
pub(crate) struct Place(Arc<(u64, Location)>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Location {
    pub(crate) file: Arc<str>,
    pub(crate) number: u32,
    pub(crate) function: Arc<str>,
}

impl Place {
    pub(crate) fn new(file: Arc<str>, number: u32, function: Arc<str>) -> Self {
        let location = Location { file, number, function };
        Self(Arc::new((FxBuildHasher.hash_one(&location), location)))
    }
}

impl Deref for Place {
    type Target = Location;

    fn deref(&self) -> &Location {
        &self.0.1
    }
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Hash for Place {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.0.hash(state);
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.number)
    }
}

/// Stands for one module. The allocator cannot look its name up, so that may come later, or never.
#[derive(Debug, Clone, Default)]
pub(crate) struct ModuleName(Arc<OnceLock<Arc<str>>>);

impl ModuleName {
    pub(crate) fn new(name: &str) -> Self {
        Self(Arc::new(Arc::<str>::from(name).into()))
    }

    /// Only the first call counts.
    pub(crate) fn set_like(&self, other: &Self) {
        if let Some(name) = other.0.get() {
            self.0.get_or_init(|| name.clone());
        }
    }

    /// A module that is inside no other has none.
    pub(crate) fn get(&self) -> Option<&str> {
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
