//! The owner token, through which Rust and Python handles both free, and the regions that list it.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use super::ledger::{Ledger, bump};

/// Something native that is let go exactly once.
pub trait Release: 'static {
    type Outcome;
    fn release(self) -> Self::Outcome;
}

/// A value whose release is its drop.
pub trait Plain: 'static {}

impl<T: Plain> Release for T {
    type Outcome = ();
    fn release(self) {}
}

type Link = Cell<Option<NonNull<Header>>>;

struct Header {
    older: Link,
    newer: Link,
    release: unsafe fn(NonNull<Header>),
    region: Cell<Option<Rc<Region>>>,
}

#[repr(C)]
struct Node<T> {
    header: Header,
    value: T,
}

/// The one right to release a `T`: not `Clone`, and by its pointer neither `Send` nor `Sync`.
///
/// The value is on the heap and listed in its region, so forgetting the token cannot leak it.
pub struct Owner<T: Release>(NonNull<Node<T>>);

/// The tokens that one scope answers for.
pub struct Region {
    pub ledger: Ledger,
    pub parent: Option<Rc<Region>>,
    newest: Link,
}

impl<T: Release> Owner<T> {
    #[inline]
    pub fn new(value: T, region: Option<Rc<Region>>) -> Self {
        unsafe fn release<T: Release>(header: NonNull<Header>) {
            drop(Owner::<T>(header.cast()));
        }
        let header = Header {
            older: Link::default(),
            newer: Link::default(),
            release: release::<T>,
            region: Cell::new(None),
        };
        let owner = Self(NonNull::from(Box::leak(Box::new(Node { header, value }))));
        if let Some(region) = region {
            bump(&region.ledger.born);
            owner.link(region);
        }
        owner
    }

    #[inline]
    pub fn region(&self) -> Option<Rc<Region>> {
        let region = self.header().region.take();
        self.header().region.set(region.clone());
        region
    }

    /// Returns the region that the token has left.
    pub fn move_to(&mut self, region: Option<Rc<Region>>) -> Option<Rc<Region>> {
        let left = self.unlink();
        if let Some(region) = region {
            self.link(region);
        }
        left
    }

    pub fn release(self) -> T::Outcome {
        // SAFETY: the token is consumed, and will not be dropped.
        unsafe { ManuallyDrop::new(self).release_in_place() }
    }

    /// Gives up the token and releases nothing.
    pub fn into_inner(self) -> T {
        let owner = ManuallyDrop::new(self);
        owner.unlink();
        // SAFETY: `new` boxed the node, no list names it, and the token will not be dropped.
        unsafe { Box::from_raw(owner.0.as_ptr()) }.value
    }

    #[inline]
    unsafe fn release_in_place(&mut self) -> T::Outcome {
        if let Some(region) = self.unlink() {
            bump(&region.ledger.released);
        }
        // SAFETY: `new` boxed the node, no list names it, and the caller uses the token no more.
        unsafe { Box::from_raw(self.0.as_ptr()) }.value.release()
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the node lives as long as its token can be reached.
        unsafe { &(*self.0.as_ptr()).header }
    }

    #[inline]
    fn link(&self, region: Rc<Region>) {
        let this = Some(self.0.cast());
        let older = region.newest.replace(this);
        if let Some(older) = older {
            // SAFETY: a listed node is alive.
            unsafe { older.as_ref() }.newer.set(this);
        }
        self.header().older.set(older);
        self.header().region.set(Some(region));
    }

    #[inline]
    fn unlink(&self) -> Option<Rc<Region>> {
        let header = self.header();
        let region = header.region.take()?;
        let (older, newer) = (header.older.take(), header.newer.take());
        // SAFETY: listed nodes are alive.
        unsafe {
            if let Some(older) = older {
                older.as_ref().newer.set(newer);
            }
            newer.map_or(&region.newest, |newer| &newer.as_ref().older).set(older);
        }
        Some(region)
    }
}

impl<T: Release> Deref for Owner<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the token is the only way to the value.
        unsafe { &(*self.0.as_ptr()).value }
    }
}

// Only for plain values: `mem::replace` would free any other from its token's thread.
impl<T: Plain> DerefMut for Owner<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the token is the only way to the value.
        unsafe { &mut (*self.0.as_ptr()).value }
    }
}

impl<T: Release> Drop for Owner<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the token's last use.
        unsafe { self.release_in_place() };
    }
}

impl Region {
    pub fn new(ledger: Ledger, parent: Option<Rc<Region>>) -> Rc<Self> {
        Rc::new(Self { ledger, parent, newest: Link::default() })
    }

    /// Releases the values of forgotten tokens, newest first. A release that panics stops no
    /// other; the first such panic is returned.
    ///
    /// # Safety
    /// No token that is still in the region may be used or dropped afterwards.
    pub unsafe fn close(&self) -> std::thread::Result<()> {
        use std::panic::{self, AssertUnwindSafe};
        let mut outcome = Ok(());
        while let Some(header) = self.newest.get() {
            // SAFETY: the caller vouches that the token is out of reach, so we stand in for it.
            let release = AssertUnwindSafe(|| unsafe { (header.as_ref().release)(header) });
            outcome = outcome.and(panic::catch_unwind(release));
        }
        self.ledger.budget.close();
        outcome
    }
}
