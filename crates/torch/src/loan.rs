//! Lends a thread's payer to the threads on which autograd runs its backward pass.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use torcharena_core::budget::{Account, Cover};

shim! {
    fn ta_begin_loan(loan: *const c_void, drop: unsafe extern "C" fn(*const c_void)) -> *mut c_void;
    fn ta_end_loan(guard: *mut c_void);
    fn ta_current_loan() -> *const c_void;
}

/// At zero, nobody needs to ask torch for a loan.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

pub struct Loan {
    pub account: Option<Account>,
    pub cover: Cover,
    /// Torch copies its thread state into futures and reducers, which outlive the pass.
    has_ended: AtomicBool,
}

impl Loan {
    /// The loan for the work that this thread is doing.
    ///
    /// # Safety
    /// The result must not be used once the caller has returned to libtorch.
    #[inline]
    pub unsafe fn current<'a>() -> Option<&'a Self> {
        if UNDER_WAY.load(Relaxed) == 0 {
            return None;
        }
        // SAFETY: the thread's state holds the loan until libtorch replaces that state.
        let loan = unsafe { ta_current_loan().cast::<Self>().as_ref() };
        loan.filter(|loan| !loan.has_ended.load(Relaxed))
    }
}

/// A loan that is under way. It cannot leave its thread, whose state it restores.
pub struct Lending {
    pub loan: Arc<Loan>,
    guard: *mut c_void,
}

impl Lending {
    pub fn begin(account: Option<Account>, cover: Cover) -> Self {
        unsafe extern "C" fn drop_loan(loan: *const c_void) {
            // SAFETY: the shim gives back, once, the reference that it was given.
            drop(unsafe { Arc::from_raw(loan.cast::<Loan>()) });
        }
        let loan = Arc::new(Loan { account, cover, has_ended: AtomicBool::new(false) });
        UNDER_WAY.fetch_add(1, Relaxed);
        // SAFETY: any thread may drop a loan.
        let guard = unsafe { ta_begin_loan(Arc::into_raw(loan.clone()).cast(), drop_loan) };
        Self { loan, guard }
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        self.loan.has_ended.store(true, Relaxed);
        UNDER_WAY.fetch_sub(1, Relaxed);
        // SAFETY: the guard is this thread's, and ends once.
        unsafe { ta_end_loan(self.guard) };
    }
}
