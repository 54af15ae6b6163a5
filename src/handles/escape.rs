//! Moving handles, and collections of them, from one scope to another.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::rc::Rc;

use torcharena_core::scope::{Owner, Region, Release, bump};

/// Being unnameable outside the crate, it seals [`Handles`].
pub enum Destination {
    Parent(Option<Rc<Region>>),
    Nowhere,
}

impl Destination {
    pub(super) fn receive<T: Release>(&self, owner: &mut Owner<T>) {
        let (to, is_kept) = match self {
            Self::Parent(parent) => (parent.clone(), false),
            Self::Nowhere => (None, true),
        };
        if let Some(left) = owner.move_to(to) {
            bump(if is_kept { &left.ledger.kept } else { &left.ledger.escaped });
        }
    }
}

/// What [`Scope::escape`](super::Scope::escape) and [`Scope::keep`](super::Scope::keep) can move:
/// handles of `'scope`, and options, tuples, arrays, vectors and maps of them.
pub trait Handles<'scope> {
    /// The same type with another lifetime.
    type In<'target>;

    #[doc(hidden)]
    fn move_to<'target>(self, destination: &Destination) -> Self::In<'target>;
}

macro_rules! collections {
    ($([$($generics:tt)*] $from:ty => $to:ty, |$all:ident, $one:ident| $body:expr;)*) => {$(
        impl<'scope, H: Handles<'scope>, $($generics)*> Handles<'scope> for $from {
            type In<'target> = $to;

            fn move_to<'target>(self, destination: &Destination) -> Self::In<'target> {
                let ($all, $one) = (self, |handles: H| handles.move_to(destination));
                $body
            }
        }
    )*};
}

collections! {
    [] Option<H> => Option<H::In<'target>>, |all, one| all.map(one);
    [const N: usize] [H; N] => [H::In<'target>; N], |all, one| all.map(one);
    [] Vec<H> => Vec<H::In<'target>>, |all, one| all.into_iter().map(one).collect();
    [K: Ord] BTreeMap<K, H> => BTreeMap<K, H::In<'target>>,
        |all, one| all.into_iter().map(|(key, value)| (key, one(value))).collect();
    [K: Eq + Hash, S: BuildHasher + Default] HashMap<K, H, S> => HashMap<K, H::In<'target>, S>,
        |all, one| all.into_iter().map(|(key, value)| (key, one(value))).collect();
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),+))*) => {$(
        impl<'scope, $($name: Handles<'scope>),+> Handles<'scope> for ($($name,)+) {
            type In<'target> = ($($name::In<'target>,)+);

            fn move_to<'target>(self, destination: &Destination) -> Self::In<'target> {
                ($(self.$index.move_to(destination),)+)
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
