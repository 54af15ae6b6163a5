//! Lets a forked child go on with all that it inherits, as one more member of the job.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Once;

use super::room::Scope;
use super::state::{Locked, PROGRESS, lock};
use super::{data_files, guard};
use crate::os::process::at_fork;

thread_local! {
    /// It has no destructor, so it works on a thread that is ending too.
    static HELD: Cell<Option<ManuallyDrop<Locked>>> = const { Cell::new(None) };
}

/// Handlers that are registered later prepare earlier, so the pager's lock comes before the
/// accounts'.
pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| at_fork(Some(prepare), Some(in_parent), Some(in_child)));
}

extern "C" fn prepare() {
    HELD.with(|held| {
        let mut pager = lock();
        pager.wait_while(|pager| pager.is_forking);
        if pager.limit().is_some() {
            move_out_what_would_be_held_twice(&mut pager);
        }
        pager.is_forking = true;
        pager.wait_while(|pager| pager.table.sums().moving > 0);
        pager.files.seal();
        held.set(Some(ManuallyDrop::new(pager)));
    });
}

/// A child keeps the pages that its parent goes on to change or move out.
fn move_out_what_would_be_held_twice(pager: &mut Locked) {
    pager.spares.release(usize::MAX);
    pager.measure();
    let has_paged = pager.job.is_some_and(|it| it.0.has_paged());
    if has_paged || pager.room(&Scope::Job).free < pager.table.sums().counted as isize {
        // Other threads may bring blocks in meanwhile.
        for _ in 0..pager.table.len() {
            let Some(start) = pager.victim(&Scope::Job).map(|it| it.1.pages.start) else { break };
            if pager.move_out(start).is_err() {
                break;
            }
        }
    }
}

fn resume(in_between: impl FnOnce(&mut Locked)) {
    if let Some(mut pager) = HELD.take().map(ManuallyDrop::into_inner) {
        pager.is_forking = false;
        in_between(&mut pager);
        PROGRESS.ring();
    }
}

extern "C" fn in_parent() {
    resume(|_| {});
}

extern "C" fn in_child() {
    guard::start_child();
    data_files::start_child();
    resume(|pager| {
        (pager.has_watcher, pager.workers, pager.claimed, pager.queued) = (false, 0, 0, 0);
        pager.spares.release(usize::MAX);
        let starts: Vec<_> = pager.table.blocks().map(|block| block.pages.start).collect();
        for start in starts {
            // The child will not do what its parent was about to.
            pager.table.change(start, |block| {
                (block.pins, block.is_inherited, block.history.expected) = (0, true, None);
            });
        }
        pager.job = pager.job.and_then(|(job, _)| Some((job, job.join()?)));
        pager.publish_limits();
        if pager.limit().is_some() {
            pager.measure();
            pager.start_watcher();
        }
    });
}
