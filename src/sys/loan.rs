//! Lends a thread's payer to the threads on which autograd runs its backward pass.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::budget::{Account, AccountId, Entry, Payer};

shim! {
    fn ta_begin_loan(loan: *const c_void, drop: unsafe extern "C" fn(*const c_void)) -> *mut c_void;
    fn ta_end_loan(guard: *mut c_void);
    fn ta_current_loan() -> *const c_void;
}

/// At zero, nobody needs to ask torch for a loan.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Loan {
    account: Option<Account>,
    shared: Option<Arc<Entry>>,
    /// What a refusal calls each account that has a limit.
    #[cfg_attr(not(extension), expect(dead_code))]
    pub(crate) names: Vec<(AccountId, String)>,
    /// Torch copies its thread state into futures and reducers, which outlive the pass.
    has_ended: AtomicBool,
}

impl Loan {
    #[inline]
    pub(crate) fn payer(&self) -> Payer<'_> {
        Payer { account: self.account.as_ref(), shared: self.shared.as_ref() }
    }

    /// The loan for the work that this thread is doing.
    ///
    /// # Safety
    /// The result must not be used once the caller has returned to libtorch.
    #[inline]
    pub(crate) unsafe fn current<'a>() -> Option<&'a Self> {
        if UNDER_WAY.load(Relaxed) == 0 {
            return None;
        }
        // SAFETY: the thread's state holds the loan until libtorch replaces that state.
        let loan = unsafe { ta_current_loan().cast::<Self>().as_ref() };
        loan.filter(|loan| !loan.has_ended.load(Relaxed))
    }
}

/// A loan that is under way. It cannot leave its thread, whose state it restores.
pub(crate) struct Lending {
    pub(crate) loan: Arc<Loan>,
    guard: *mut c_void,
}

impl Lending {
    pub(crate) fn begin(payer: Payer<'_>, names: Vec<(AccountId, String)>) -> Self {
        unsafe extern "C" fn drop_loan(loan: *const c_void) {
            // SAFETY: the shim gives back, once, the reference that it was given.
            drop(unsafe { Arc::from_raw(loan.cast::<Loan>()) });
        }
        let (account, shared) = (payer.account.cloned(), payer.shared.cloned());
        let loan = Arc::new(Loan { account, shared, names, has_ended: AtomicBool::new(false) });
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
