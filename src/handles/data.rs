//! Data in and out of tensors, with the checks that tch leaves out.

use tch::Kind;

use super::{Error, Result, Scope, Tensor};

mod sealed {
    pub trait Stored: Sized {
        /// A type of the same size for which every bit pattern is valid.
        type Bits: tch::kind::Element + Default + Copy;
        fn from_bits(bits: Vec<Self::Bits>) -> Vec<Self>;
    }
}

/// A Rust type that tensors can hold: `bool`, `u8`, `i8`, `i16`, `i32`, `i64`, `f32` or `f64`.
pub trait Element: tch::kind::Element + sealed::Stored + Copy {}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Element for $number {}
        impl sealed::Stored for $number {
            type Bits = Self;
            fn from_bits(bits: Vec<Self>) -> Vec<Self> {
                bits
            }
        }
    )*};
}

numbers!(u8, i8, i16, i32, i64, f32, f64);

impl Element for bool {}
impl sealed::Stored for bool {
    type Bits = u8;
    fn from_bits(bits: Vec<u8>) -> Vec<Self> {
        bits.into_iter().map(|byte| byte != 0).collect()
    }
}

impl<'scope> Scope<'scope, '_> {
    /// A copy of `data`, in row-major order, which must have just the elements that `shape` needs.
    pub fn from_slice<T: Element>(&self, data: &[T], shape: &[i64]) -> Result<Tensor<'scope>> {
        let count =
            shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.try_into().ok()?));
        let Some(count) = count else {
            return Err(Error::Invalid(format!("the shape {shape:?} is negative or overflows")));
        };
        let given = data.len();
        if count != given {
            let text = format!("the shape {shape:?} needs {count} elements, but there are {given}");
            return Err(Error::Invalid(text));
        }
        // Resizing to the same count keeps the data and, unlike reshaping, makes no view.
        let mut tensor = tch::Tensor::f_from_slice(data)?;
        drop(tensor.f_resize_(shape)?);
        Ok(self.adopt(tensor))
    }
}

impl Tensor<'_> {
    /// The elements in row-major order. `T` must be the tensor's own type: see [`Self::to_kind`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let kind = self.kind()?;
        if kind != T::KIND {
            let text = format!("expected a tensor of dtype {:?}, not {kind:?}", T::KIND);
            return Err(Error::Invalid(text));
        }
        read(&self.owner.raw, self.numel())
    }

    /// The only element, converted to `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.numel() != 1 {
            let text = format!("item() needs one element, not the shape {:?}", self.shape());
            return Err(Error::Invalid(text));
        }
        let converted = self.owner.raw.f_detach()?.f_to_dtype(T::KIND, false, false)?;
        Ok(read(&converted, 1)?[0])
    }
}

fn read<T: Element>(tensor: &tch::Tensor, count: usize) -> Result<Vec<T>> {
    // A lazily negated view stores the values before their negation.
    let mut plain = tensor.f_detach()?.f_resolve_neg()?;
    if T::KIND == Kind::Bool {
        plain = plain.f_view_dtype(Kind::Uint8)?;
    }
    let mut bits = Vec::new();
    // An expanded tensor can have more elements than there is memory.
    bits.try_reserve_exact(count)
        .map_err(|error| Error::OutOfMemory(format!("{count} elements: {error}")))?;
    bits.resize(count, T::Bits::default());
    plain.f_copy_data(&mut bits, count)?;
    Ok(T::from_bits(bits))
}
