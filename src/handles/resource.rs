//! Native pointers under the same rules as tensors.

use std::fmt;
use std::marker::PhantomData;

use torcharena_core::budget::{Charge, Refusal};
use torcharena_core::scope::{Owner, Release};
use torcharena_torch::allocator::Router;

use super::escape::{Destination, Handles};
use super::scope::CurrentScope;
use super::{Error, Result, Scope};

struct Pointer {
    address: *mut (),
    free: Box<dyn FnOnce()>,
    _charge: Charge,
}

impl Release for Pointer {
    type Outcome = ();

    fn release(self) {
        (self.free)();
    }
}

/// The one handle on a native pointer. It is freed once, on the thread that made it.
pub struct Resource<'scope, T> {
    owner: Owner<Pointer>,
    _scope: PhantomData<(&'scope (), *mut T)>,
}

impl<'scope> Scope<'scope, '_> {
    /// Takes over `pointer`, which `free` releases. `bytes` count towards the scope's limit.
    ///
    /// If they would pass it, the pointer is freed at once. A null pointer is an error.
    pub fn resource<T: 'static>(
        &self,
        pointer: *mut T,
        bytes: usize,
        free: impl FnOnce(*mut T) + 'static,
    ) -> Result<Resource<'scope, T>> {
        if pointer.is_null() {
            return Err(Error::Invalid("the pointer of a resource is null".into()));
        }
        let charged = match isize::try_from(bytes) {
            Ok(_) => Charge::new((&self.region.ledger.budget).into(), bytes),
            Err(_) => Err(Refusal::Exhausted { requested: bytes }),
        };
        let charge = match charged {
            Ok(charge) => charge,
            Err(refusal) => {
                free(pointer);
                return Err(Error::OutOfMemory(CurrentScope::explain(refusal)));
            }
        };
        let free = Box::new(move || free(pointer));
        let pointer = Pointer { address: pointer.cast(), free, _charge: charge };
        Ok(Resource { owner: Owner::new(pointer, Some(self.region.clone())), _scope: PhantomData })
    }
}

impl<T> Resource<'_, T> {
    /// The pointer, which is valid for as long as this handle lives.
    pub fn as_ptr(&self) -> *mut T {
        self.owner.address.cast()
    }

    /// Frees it now, as dropping it does.
    pub fn close(self) {
        self.owner.release();
    }
}

impl<'scope, T> Handles<'scope> for Resource<'scope, T> {
    type In<'target> = Resource<'target, T>;

    fn move_to<'target>(mut self, destination: &Destination) -> Resource<'target, T> {
        destination.receive(&mut self.owner);
        Resource { owner: self.owner, _scope: PhantomData }
    }
}

impl<T> fmt::Debug for Resource<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Resource({:p})", self.as_ptr())
    }
}
