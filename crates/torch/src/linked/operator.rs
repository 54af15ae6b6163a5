//! Puts a pair of Rust functions into the autograd graph.

use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::{ptr, slice};

use torch_sys::C_tensor;

use crate::message::{Thrown, caught, checked, lend};
use crate::tensor::Native;

type Kernel = unsafe extern "C" fn(
    *mut c_void,
    *const Native<'_>,
    usize,
    *mut *mut C_tensor,
    usize,
) -> *const c_char;

/// Mirrors `Callbacks` in operator.cpp.
#[repr(C)]
struct Callbacks {
    state: *mut c_void,
    forward: Kernel,
    backward: Kernel,
    drop: unsafe extern "C" fn(*mut c_void),
}

shim! {
    fn ta_apply_operator(
        callbacks: *const Callbacks,
        inputs: *const Native<'_>,
        count: usize,
        output: *mut *mut C_tensor,
    ) -> *const c_char;
}

pub type Results = Result<Vec<Option<tch::Tensor>>, String>;

/// Autograd may call it and drop it on any thread.
pub trait Differentiable: Send + Sync + 'static {
    /// Takes the inputs, and returns the one output.
    fn forward(&self, inputs: &[Native<'_>]) -> Results;
    /// Takes the inputs, the output and its gradient, and returns a gradient for each input.
    fn backward(&self, arguments: &[Native<'_>]) -> Results;
}

pub fn apply<D: Differentiable>(operator: D, inputs: &[Native<'_>]) -> Result<tch::Tensor, Thrown> {
    let callbacks = Callbacks {
        state: Box::into_raw(Box::new(operator)).cast(),
        forward: kernel::<D, true>,
        backward: kernel::<D, false>,
        drop: drop_state::<D>,
    };
    let mut output = ptr::null_mut();
    // SAFETY: the shim takes over the state, and on success gives us a new tensor.
    unsafe {
        checked(ta_apply_operator(&callbacks, inputs.as_ptr(), inputs.len(), &mut output))?;
        Ok(tch::Tensor::from_ptr(output))
    }
}

unsafe extern "C" fn kernel<D: Differentiable, const FORWARD: bool>(
    state: *mut c_void,
    arguments: *const Native<'_>,
    count: usize,
    results: *mut *mut C_tensor,
    result_count: usize,
) -> *const c_char {
    // SAFETY: the state is the box from `apply`.
    let operator = unsafe { &*state.cast::<D>() };
    let arguments = match count {
        0 => &[],
        // SAFETY: the shim passes an array of this length.
        _ => unsafe { slice::from_raw_parts(arguments, count) },
    };
    let run = || if FORWARD { operator.forward(arguments) } else { operator.backward(arguments) };
    match panic::catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(tensors)) => {
            for (index, tensor) in tensors.into_iter().take(result_count).enumerate() {
                if let Some(tensor) = tensor {
                    // SAFETY: the index is within the shim's array, and the shim deletes the
                    // tensor.
                    unsafe { *results.add(index) = ManuallyDrop::new(tensor).as_mut_ptr() };
                }
            }
            ptr::null()
        }
        Ok(Err(message)) => lend(&message),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            lend(&format!("{} panicked: {text}", std::any::type_name::<D>()))
        }
    }
}

unsafe extern "C" fn drop_state<D>(state: *mut c_void) {
    // SAFETY: the shim drops the box from `apply` once.
    let state = unsafe { Box::from_raw(state.cast::<D>()) };
    // The panic hook has already reported it, and a C++ destructor has nowhere to send it.
    caught(|| drop(state));
}
