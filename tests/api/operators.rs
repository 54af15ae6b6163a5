use std::sync::Arc;

use torcharena::{Error, Operator, Result, Scope, Tensor, scope};

use crate::assert_fails_with;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Refuses,
    Throws,
    Panics,
    WrongCount,
    WrongShape,
}

struct Square {
    forward: Fault,
    backward: Fault,
    _alive: Arc<()>,
}

fn misbehave(s: &Scope<'_, '_>, fault: Fault) -> Result<()> {
    std::mem::forget(s.zeros(&[1000])?);
    match fault {
        Fault::Refuses => Err(Error::Invalid("refused".into())),
        Fault::Throws => s.zeros(&[-1]).map(drop),
        Fault::Panics => panic!("at the disco"),
        _ => Ok(()),
    }
}

impl Operator for Square {
    fn forward<'s>(&self, s: &Scope<'s, '_>, inputs: &[Tensor<'s>]) -> Result<Tensor<'s>> {
        misbehave(s, self.forward)?;
        let squares: Vec<f32> = inputs[0].to_vec::<f32>()?.iter().map(|x| x * x).collect();
        s.from_slice(&squares, &inputs[0].shape())
    }

    fn backward<'s>(
        &self,
        s: &Scope<'s, '_>,
        inputs: &[Tensor<'s>],
        _: &Tensor<'s>,
        gradient: &Tensor<'s>,
    ) -> Result<Vec<Option<Tensor<'s>>>> {
        misbehave(s, self.backward)?;
        Ok(match self.backward {
            Fault::WrongCount => vec![],
            Fault::WrongShape => vec![Some(s.zeros(&[7])?)],
            _ => vec![Some(inputs[0].mul_scalar(2.0)?.mul(gradient)?)],
        })
    }
}

/// The gradient of `3 * sum(x²)` at `[1, 2]`. Whatever happens, nothing may be left behind.
fn gradient(forward: Fault, backward: Fault) -> Result<Vec<f32>> {
    let alive = Arc::new(());
    scope(|s| {
        let gradient = s.nested(|inner| {
            let x = inner.from_slice(&[1.0f32, 2.0], &[2])?.with_grad()?;
            let y = inner.apply(Square { forward, backward, _alive: alive.clone() }, &[&x])?;
            assert_eq!(y.to_vec::<f32>()?, [1.0, 4.0]);
            y.mul_scalar(3.0)?.sum()?.backward()?;
            x.grad().unwrap().to_vec()
        });
        assert_eq!((s.stats().live_bytes, Arc::strong_count(&alive)), (0, 1));
        gradient
    })
}

#[test]
fn autograd_runs_through_an_operator() {
    assert_eq!(gradient(Fault::None, Fault::None).unwrap(), [6.0, 12.0]);
}

#[test]
fn an_operators_own_error_arrives_unchanged() {
    assert!(matches!(gradient(Fault::Refuses, Fault::None), Err(Error::Invalid(_))));
}

#[test]
fn a_failure_in_either_direction_is_an_error_and_leaks_nothing() {
    for (fault, cause) in [
        (Fault::Refuses, "refused"),
        (Fault::Throws, "negative"),
        (Fault::Panics, "panicked: at the disco"),
    ] {
        assert_fails_with(gradient(fault, Fault::None), cause);
        assert_fails_with(gradient(Fault::None, fault), cause);
    }
    assert_fails_with(gradient(Fault::None, Fault::WrongCount), "0 gradients for 1 inputs");
    assert_fails_with(gradient(Fault::None, Fault::WrongShape), "invalid gradient");
}
