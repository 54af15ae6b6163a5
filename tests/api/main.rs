//! The Rust API, as a user's crate sees it.

mod models;
mod operators;
mod scopes;
mod shared_models;
mod tensors;

/// The message of an error that must occur.
#[track_caller]
fn failure<T: std::fmt::Debug>(result: torcharena::Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[track_caller]
fn assert_fails_with<T: std::fmt::Debug>(result: torcharena::Result<T>, cause: &str) {
    let message = failure(result);
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}
