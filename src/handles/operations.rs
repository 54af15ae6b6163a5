//! The table of operations. Each row forwards to one of tch's fallible methods.

use tch::Reduction::Mean;
use tch::{Device, Kind};

use super::{Result, Scope, Tensor};

const CPU_FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
const CPU_LONG: (Kind, Device) = (Kind::Int64, Device::Cpu);
const NONE: Option<&tch::Tensor> = None;

#[inline]
fn raw<'a>(tensor: &'a Tensor<'_>) -> &'a tch::Tensor {
    &tensor.owner.raw
}

fn raws<'a>(tensors: &[&'a Tensor<'_>]) -> Vec<&'a tch::Tensor> {
    tensors.iter().copied().map(raw).collect()
}

macro_rules! constructors {
    ($($doc:literal $name:ident($($argument:ident: $kind:ty),*) = $raw:ident($($passed:expr),*);)*) => {
        impl<'scope> Scope<'scope, '_> {$(
            #[doc = $doc]
            #[inline]
            pub fn $name(&self, $($argument: $kind),*) -> Result<Tensor<'scope>> {
                Ok(self.adopt(tch::Tensor::$raw($($passed),*)?))
            }
        )*}
    };
}

macro_rules! operations {
    ($($doc:literal $name:ident($($argument:ident: $kind:ty),*) = $raw:ident($($passed:expr),*);)*) => {
        // These return a `Result`, which the operator traits of the same names could not be.
        #[allow(clippy::should_implement_trait)]
        impl Tensor<'_> {$(
            #[doc = $doc]
            #[inline]
            pub fn $name(&self, $($argument: $kind),*) -> Result<Self> {
                Ok(self.sibling(self.owner.raw.$raw($($passed),*)?))
            }
        )*}
    };
}

macro_rules! in_place {
    ($($doc:literal $name:ident($($argument:ident: $kind:ty),*) = $raw:ident($passed:expr);)*) => {
        impl Tensor<'_> {$(
            #[doc = $doc]
            #[inline]
            pub fn $name(&mut self, $($argument: $kind),*) -> Result<()> {
                self.owner.raw.$raw($passed).map(drop).map_err(Into::into)
            }
        )*}
    };
}

constructors! {
    "`f32` of unspecified values, which are initialised because safe code can read them."
        empty(shape: &[i64]) = f_zeros(shape, CPU_FLOAT);
    "`f32` zeros." zeros(shape: &[i64]) = f_zeros(shape, CPU_FLOAT);
    "`f32` ones." ones(shape: &[i64]) = f_ones(shape, CPU_FLOAT);
    "`f32`, all `value`." full(shape: &[i64], value: f64) = f_full(shape, value, CPU_FLOAT);
    "`f32`, uniform from 0 to 1." rand(shape: &[i64]) = f_rand(shape, CPU_FLOAT);
    "`f32`, standard normal." randn(shape: &[i64]) = f_randn(shape, CPU_FLOAT);
    "The `f32` identity matrix." eye(size: i64) = f_eye(size, CPU_FLOAT);
    "`i64`, from 0 up to but not including `end`." arange(end: i64) = f_arange(end, CPU_LONG);
    "`i64`, uniform from 0 up to but not including `end`."
        randint(end: i64, shape: &[i64]) = f_randint(end, shape, CPU_LONG);
    "A random order of `arange(end)`." randperm(end: i64) = f_randperm(end, CPU_LONG);
    "Joins tensors along a dimension." cat(parts: &[&Tensor<'_>], dim: i64) = f_cat(&raws(parts), dim);
    "Joins tensors along a new dimension." stack(parts: &[&Tensor<'_>], dim: i64) = f_stack(&raws(parts), dim);
    "The rows of `weight` at `indices`."
        embedding(weight: &Tensor<'_>, indices: &Tensor<'_>) = f_embedding(raw(weight), raw(indices), -1, false, false);
}

operations! {
    // Conversion
    "Converts the elements." to_kind(kind: Kind) = f_to_dtype(kind, false, false);
    "Moves to a device." to_device(device: Device) = f_to_device(device);
    "Shares the memory, but not the graph." detach() = f_detach();
    "A copy with memory of its own." copy() = f_alias_copy();
    "The same elements in row-major order, copied if need be." contiguous() = f_contiguous();
    "Zeros of the same shape, type and device." zeros_like() = f_zeros_like();

    // Arithmetic
    "`self + other`" add(other: &Tensor<'_>) = f_add(raw(other));
    "`self - other`" sub(other: &Tensor<'_>) = f_sub(raw(other));
    "`self * other`" mul(other: &Tensor<'_>) = f_mul(raw(other));
    "`self / other`, in floating point." div(other: &Tensor<'_>) = f_div(raw(other));
    "`self / other`, rounded down. An integer zero is an error." floor_div(other: &Tensor<'_>) = f_floor_divide(raw(other));
    "`self + value`" add_scalar(value: f64) = f_add_scalar(value);
    "`self * value`" mul_scalar(value: f64) = f_mul_scalar(value);
    "`self / value`" div_scalar(value: f64) = f_div_scalar(value);
    "Raises each element to a power." pow(exponent: f64) = f_pow_tensor_scalar(exponent);
    "`-self`" neg() = f_neg();
    "Absolute values." abs() = f_abs();
    "Exponentials." exp() = f_exp();
    "Natural logarithms." log() = f_log();
    "Square roots." sqrt() = f_sqrt();
    "Sines." sin() = f_sin();
    "Cosines." cos() = f_cos();
    "Limits each element to a range." clamp(min: f64, max: f64) = f_clamp(min, max);
    "`self == other`, by element." eq(other: &Tensor<'_>) = f_eq_tensor(raw(other));
    "`self < other`, by element." lt(other: &Tensor<'_>) = f_lt_tensor(raw(other));
    "`self > other`, by element." gt(other: &Tensor<'_>) = f_gt_tensor(raw(other));

    // Layers
    "The matrix product, batched and broadcast." matmul(other: &Tensor<'_>) = f_matmul(raw(other));
    "`self @ weight.T + bias`" linear(weight: &Tensor<'_>, bias: Option<&Tensor<'_>>) = f_linear(raw(weight), bias.map(raw));
    "Convolution over the last dimension."
        conv1d(weight: &Tensor<'_>, bias: Option<&Tensor<'_>>, stride: i64, padding: i64)
        = f_conv1d(raw(weight), bias.map(raw), stride, padding, 1, 1);
    "Convolution over the last two dimensions."
        conv2d(weight: &Tensor<'_>, bias: Option<&Tensor<'_>>, stride: i64, padding: i64)
        = f_conv2d(raw(weight), bias.map(raw), [stride; 2], [padding; 2], [1; 2], 1);
    "The maximum of each square window."
        max_pool2d(size: i64, stride: i64, padding: i64) = f_max_pool2d([size; 2], [stride; 2], [padding; 2], [1; 2], false);
    "The mean of each square window."
        avg_pool2d(size: i64, stride: i64, padding: i64)
        = f_avg_pool2d([size; 2], [stride; 2], [padding; 2], false, true, None);
    "Averages down to a given height and width."
        adaptive_avg_pool2d(height: i64, width: i64) = f_adaptive_avg_pool2d([height, width]);
    "Normalises over the last dimensions, which have `shape`."
        layer_norm(shape: &[i64], weight: Option<&Tensor<'_>>, bias: Option<&Tensor<'_>>)
        = f_layer_norm(shape, weight.map(raw), bias.map(raw), 1e-5, false);
    "In training, zeroes a share of the elements and scales up the rest."
        dropout(share: f64, is_training: bool) = f_dropout(share, is_training);

    // Activations
    "`max(self, 0)`" relu() = f_relu();
    "The exact Gaussian error linear unit." gelu() = f_gelu("none");
    "`self * sigmoid(self)`" silu() = f_silu();
    "The logistic function." sigmoid() = f_sigmoid();
    "The hyperbolic tangent." tanh() = f_tanh();
    "Probabilities along a dimension." softmax(dim: i64) = f_softmax(dim, None);
    "Log-probabilities along a dimension." log_softmax(dim: i64) = f_log_softmax(dim, None);

    // Reductions
    "The sum of all elements." sum() = f_sum(None);
    "The mean of all elements." mean() = f_mean(None);
    "The largest element." max() = f_max();
    "The smallest element." min() = f_min();
    "The Euclidean norm of all elements." norm() = f_norm();
    "Sums along dimensions." sum_over(dims: &[i64], keep_dims: bool) = f_sum_dim_intlist(dims, keep_dims, None);
    "Means along dimensions." mean_over(dims: &[i64], keep_dims: bool) = f_mean_dim(dims, keep_dims, None);
    "Maxima along dimensions." max_over(dims: &[i64], keep_dims: bool) = f_amax(dims, keep_dims);
    "The index of each maximum along a dimension." argmax(dim: i64) = f_argmax(dim, false);

    // Indexing
    "The slices at `indices` along a dimension."
        index_select(dim: i64, indices: &Tensor<'_>) = f_index_select(dim, raw(indices));
    "One element along a dimension for each of `indices`."
        gather(dim: i64, indices: &Tensor<'_>) = f_gather(dim, raw(indices), false);
    "A copy with `value` where `mask` is true." masked_fill(mask: &Tensor<'_>, value: f64) = f_masked_fill(raw(mask), value);
    "A copy with zeros above a diagonal." tril(diagonal: i64) = f_tril(diagonal);

    // Views
    "A view of one slice, without that dimension." select(dim: i64, index: i64) = f_select(dim, index);
    "A view of a range along a dimension." narrow(dim: i64, start: i64, length: i64) = f_narrow(dim, start, length);
    "Another shape, as a view where possible. One size may be -1." reshape(shape: &[i64]) = f_reshape(shape);
    "Merges the dimensions from `first` on." flatten(first: i64) = f_flatten(first, -1);
    "A view with two dimensions swapped." transpose(first: i64, second: i64) = f_transpose(first, second);
    "A view with the dimensions reordered." permute(dims: &[i64]) = f_permute(dims);
    "A view without a dimension of size 1." squeeze(dim: i64) = f_squeeze_dim(dim);
    "A view with a new dimension of size 1." unsqueeze(dim: i64) = f_unsqueeze(dim);
    "A view that repeats dimensions of size 1." expand(shape: &[i64]) = f_expand(shape, false);

    // Losses
    "The mean cross-entropy of logits, for class indices."
        cross_entropy(classes: &Tensor<'_>) = f_cross_entropy_loss(raw(classes), NONE, Mean, -100, 0.0);
    "The mean binary cross-entropy of logits."
        binary_cross_entropy(targets: &Tensor<'_>) = f_binary_cross_entropy_with_logits(raw(targets), NONE, NONE, Mean);
    "The mean squared error." mse(targets: &Tensor<'_>) = f_mse_loss(raw(targets), Mean);
}

in_place! {
    "Sets every element." fill(value: f64) = f_fill_(value);
    "Copies `source` in, broadcasting it." assign(source: &Tensor<'_>) = f_copy_(raw(source));
    "`self += other`" add_in_place(other: &Tensor<'_>) = f_add_(raw(other));
    "`self -= other`" sub_in_place(other: &Tensor<'_>) = f_sub_(raw(other));
    "`self *= other`" mul_in_place(other: &Tensor<'_>) = f_mul_(raw(other));
}
