//! Custom operators with a gradient.

use std::sync::{Arc, Mutex, PoisonError};

use torcharena_torch::operator::{self, Differentiable, Results};
use torcharena_torch::tensor::{Native, is_grad_enabled};

use super::scope::borrowing_the_allocator;
use super::{Error, Result, Scope, Tensor};

/// An operation written in Rust that autograd can differentiate once.
///
/// Each direction runs in a scope of its own. An `Err` or a panic reaches the caller as an error.
pub trait Operator: Send + Sync + 'static {
    /// Computes the output. It must not change its inputs.
    fn forward<'scope>(
        &self,
        scope: &Scope<'scope, '_>,
        inputs: &[Tensor<'scope>],
    ) -> Result<Tensor<'scope>>;

    /// Given the `gradient` of `output`, returns one for each input, or `None` where it has none.
    fn backward<'scope>(
        &self,
        scope: &Scope<'scope, '_>,
        inputs: &[Tensor<'scope>],
        output: &Tensor<'scope>,
        gradient: &Tensor<'scope>,
    ) -> Result<Vec<Option<Tensor<'scope>>>>;
}

impl<'scope> Scope<'scope, '_> {
    /// Runs a custom operator, and records it in the autograd graph.
    pub fn apply(&self, operator: impl Operator, inputs: &[&Tensor<'_>]) -> Result<Tensor<'scope>> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.native()).collect();
        Ok(self.adopt(apply(operator, &inputs)?))
    }
}

pub(super) fn apply(operator: impl Operator, inputs: &[Native<'_>]) -> Result<tch::Tensor> {
    let forward_error = Arc::new(Mutex::new(None));
    let applied =
        operator::apply(Adapter { operator, forward_error: forward_error.clone() }, inputs);
    let own = forward_error.lock().unwrap_or_else(PoisonError::into_inner).take();
    applied.map_err(|thrown| own.unwrap_or_else(|| thrown.into()))
}

struct Adapter<O> {
    operator: O,
    /// Only text crosses libtorch, so the error itself goes round it.
    forward_error: Arc<Mutex<Option<Error>>>,
}

fn handles<'scope>(scope: &Scope<'scope, '_>, tensors: &[Native<'_>]) -> Vec<Tensor<'scope>> {
    tensors.iter().map(|tensor| scope.adopt(tensor.share())).collect()
}

impl<O: Operator> Differentiable for Adapter<O> {
    fn forward(&self, inputs: &[Native<'_>]) -> Results {
        let output = borrowing_the_allocator(|scope| {
            Ok(self.operator.forward(scope, &handles(scope, inputs))?.into_raw())
        });
        output.map(|output| vec![Some(output)]).map_err(|error: Error| {
            let message = error.to_string();
            *self.forward_error.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            message
        })
    }

    fn backward(&self, arguments: &[Native<'_>]) -> Results {
        let name = std::any::type_name::<O>();
        // What `backward` computes outside libtorch would silently count as a constant.
        if is_grad_enabled() {
            return Err(format!(
                "{name} can be differentiated only once, so create_graph must be off"
            ));
        }
        borrowing_the_allocator(|scope| {
            let arguments = handles(scope, arguments);
            let [inputs @ .., output, gradient] = &arguments[..] else { return Ok(Vec::new()) };
            let gradients = self.operator.backward(scope, inputs, output, gradient);
            let gradients = gradients.map_err(|error| format!("{name}: {error}"))?;
            let (given, needed) = (gradients.len(), inputs.len());
            if given != needed {
                return Err(format!("{name} returned {given} gradients for {needed} inputs"));
            }
            Ok(gradients.into_iter().map(|gradient| gradient.map(Tensor::into_raw)).collect())
        })
    }
}
