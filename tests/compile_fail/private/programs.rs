//! Misuses of the extension's private types. `check.rs` compiles this file into the extension.
//!
//! Each rejected line is marked with its error, and has a twin that differs in that one point.
#![allow(unused)]

use std::thread;

use pyo3::prelude::*;
use torcharena_core::scope::{Lender, Loan, Owner, Release, ReleaseQueue, ThreadBound};

use crate::cpython::{CallId, Frame, Gil, ThisThread};

/// It is `Send` and `Sync`, as the real payload is, so only its wrappers can bind it to a thread.
struct Payload;

impl Release for Payload {
    type Outcome = ();
    fn release(self) {}
}

fn token_sent_to_a_thread(bound: ThreadBound<Payload>) {
    let token = bound.take().unwrap();
    #[cfg(misuse = "rejected")]
    thread::spawn(move || token.release()); // error[E0277]
    #[cfg(misuse = "accepted")]
    thread::spawn(move || bound.take().map(Owner::release));
}

fn queued_tokens_sent_to_a_thread(queue: std::sync::Arc<ReleaseQueue<Payload>>) {
    let tokens = queue.drain();
    #[cfg(misuse = "rejected")]
    thread::spawn(move || drop(tokens)); // error[E0277]
    #[cfg(misuse = "accepted")]
    thread::spawn(move || drop(queue.drain()));
}

fn payload_moved_out_of_its_token(token: Owner<Payload>) {
    #[cfg(misuse = "rejected")]
    let payload = *token; // error[E0507]
    #[cfg(misuse = "accepted")]
    let payload = &*token;
}

fn payload_swapped_out_of_its_token(mut token: Owner<Payload>) {
    #[cfg(misuse = "rejected")]
    let payload = std::mem::replace(&mut *token, Payload); // error[E0596]
    #[cfg(misuse = "accepted")]
    let token = std::mem::replace(&mut token, Owner::new(Payload, None));
}

fn token_released_twice(token: Owner<Payload>, other: Owner<Payload>) {
    token.release();
    #[cfg(misuse = "rejected")]
    token.release(); // error[E0382]
    #[cfg(misuse = "accepted")]
    other.release();
}

fn payload_released_by_a_peek(bound: ThreadBound<Payload>) {
    #[cfg(misuse = "rejected")]
    bound.peek(|payload| payload.release()); // error[E0507]
    #[cfg(misuse = "accepted")]
    bound.take().map(|token| token.release());
}

fn abandoned_payload_released(bound: ThreadBound<Payload>) {
    #[cfg(misuse = "rejected")]
    bound.abandon().map(|abandoned| abandoned.release()); // error[E0599]
    #[cfg(misuse = "accepted")]
    bound.abandon().map(|abandoned| drop(abandoned));
}

fn abandoned_payload_unwrapped(bound: ThreadBound<Payload>) {
    #[cfg(misuse = "rejected")]
    bound.abandon().map(|abandoned| abandoned.0); // error[E0616]
    #[cfg(misuse = "accepted")]
    bound.abandon().map(|abandoned| abandoned);
}

fn payload_taken_without_the_thread_check(bound: ThreadBound<Payload>) {
    #[cfg(misuse = "rejected")]
    bound.take_anywhere(); // error[E0624]
    #[cfg(misuse = "accepted")]
    bound.take();
}

fn token_stored_for_any_thread(token: Owner<Payload>) {
    #[cfg(misuse = "rejected")]
    Gil::new(token); // error[E0277]
    #[cfg(misuse = "accepted")]
    Gil::new(Payload);
}

fn frame_stored_for_any_thread(frame: Frame<'static>, thread: ThisThread<'static>) {
    #[cfg(misuse = "rejected")]
    Gil::new(frame); // error[E0277]
    #[cfg(misuse = "rejected")]
    Gil::new(thread); // error[E0277]
    #[cfg(misuse = "accepted")]
    Gil::new(frame.call());
}

fn frame_outlives_its_call() {
    #[cfg(misuse = "rejected")]
    Python::attach(|py| ThisThread::attached(py).frames().next()); // error: lifetime
    #[cfg(misuse = "accepted")]
    Python::attach(|py| ThisThread::attached(py).frames().next().map(Frame::call));
}

fn frame_stored_outside_its_call(frames: &mut Vec<Frame<'static>>, calls: &mut Vec<CallId>) {
    #[cfg(misuse = "rejected")]
    ThisThread::with(|thread| frames.extend(thread.frames())); // error[E0521]
    #[cfg(misuse = "accepted")]
    ThisThread::with(|thread| calls.extend(thread.frames().map(Frame::call)));
}

fn thread_outlives_its_call() {
    #[cfg(misuse = "rejected")]
    ThisThread::with(|thread| thread); // error: lifetime
    #[cfg(misuse = "accepted")]
    ThisThread::with(|thread| thread.context_id());
}

fn frame_read_on_another_thread(frame: Frame<'_>) {
    let call = frame.call();
    #[cfg(misuse = "rejected")]
    thread::scope(|s| drop(s.spawn(move || frame.call()))); // error[E0277]
    #[cfg(misuse = "accepted")]
    thread::scope(|s| drop(s.spawn(move || call)));
}

fn payload_released_by_a_borrower(loan: Loan<Payload>) {
    #[cfg(misuse = "rejected")]
    (*loan).release(); // error[E0507]
    #[cfg(misuse = "accepted")]
    loan.end().map(Owner::release);
}

struct OneThreads(std::rc::Rc<()>);

impl Release for OneThreads {
    type Outcome = ();
    fn release(self) {}
}

fn thread_bound_payload_lent(payload: OneThreads) {
    #[cfg(misuse = "rejected")]
    Lender::new(payload); // error[E0277]
    #[cfg(misuse = "accepted")]
    Lender::new(Payload);
}
