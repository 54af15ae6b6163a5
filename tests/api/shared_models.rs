use std::sync::{Arc, Barrier};
use std::thread;

use torcharena::{BorrowedModel, Layer, Optimizer, Result, SharedModel, scope};

use crate::assert_fails_with;
use crate::models::write_torchscript;

/// A model that gives `value`, and holds `witness` until it is freed.
fn giving(value: f64, witness: Arc<()>) -> Result<SharedModel> {
    let layer = Layer::sync_function(move |x| {
        let _held = &witness;
        x.mul_scalar(value)
    });
    scope(|s| Ok(s.model(layer)?.share()?))
}

fn answer(model: &BorrowedModel) -> Result<f64> {
    scope(|s| model.forward(&s.ones(&[1])?)?.item())
}

#[test]
fn a_model_that_was_replaced_or_closed_goes_with_its_last_borrow() -> Result<()> {
    let (first, second) = (Arc::new(()), Arc::new(()));
    let is_freed = |witness: &Arc<()>| Arc::strong_count(witness) == 1;
    let served = giving(1.0, first.clone())?;
    let (old, also_old) = (served.borrow(), served.borrow());
    served.replace(giving(2.0, second.clone())?);
    let new = served.borrow();
    served.close();
    drop(also_old);
    assert_eq!((answer(&old)?, answer(&new)?), (1.0, 2.0));
    thread::spawn(move || drop(old)).join().unwrap();
    assert!(is_freed(&first) && !is_freed(&second));
    drop(new);
    assert!(is_freed(&second));
    Ok(())
}

#[test]
fn threads_get_the_answers_of_the_version_that_they_borrowed() -> Result<()> {
    let (witness, turn) = (Arc::new(()), Barrier::new(4));
    let served = giving(0.0, witness.clone())?;
    thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                let answers: Vec<_> = (0..20)
                    .map(|_| {
                        let model = served.borrow();
                        turn.wait();
                        let answer = answer(&model).ok();
                        turn.wait();
                        answer
                    })
                    .collect();
                assert!(answers.into_iter().eq((0..20).map(|it| Some(f64::from(it)))));
            });
        }
        for version in 1..=20 {
            turn.wait();
            served.replace(giving(version.into(), witness.clone()).unwrap());
            turn.wait();
        }
    });
    assert_eq!(Arc::strong_count(&witness), 2);
    Ok(())
}

#[test]
fn a_trained_model_is_shared_frozen_and_leaves_its_scope() -> Result<()> {
    scope(|s| {
        let layers = [
            ("a", Layer::linear(8, 8, true)),
            ("b", Layer::batch_norm(8)),
            ("", Layer::dropout(0.5)),
        ];
        let mut model = s.model(Layer::sequence(layers))?;
        let x = s.keep(s.randn(&[4, 8])?);
        model.set_optimizer(Optimizer::Adam { learning_rate: 0.1, weight_decay: 0.0 })?;
        model.forward(&x)?.sum()?.backward()?;
        model.step()?;
        let expected = model.forward(&x)?.to_vec::<f32>()?;
        model.forward(&x)?.sum()?.backward()?;
        model.set_training(true)?;
        let served = model.share()?;
        // The input, the weights and the statistics. Gradients and the optimizer have gone.
        assert_eq!(s.stats().live_bytes, 4 * (32 + 72 + 32));
        let output = served.borrow().forward(&x)?;
        assert!(!output.requires_grad());
        assert_eq!(output.to_vec::<f32>()?, expected);
        Ok(())
    })
}

#[test]
fn what_ties_a_model_to_its_thread_is_named_and_the_model_comes_back() -> Result<()> {
    scope(|s| {
        let bound = Layer::residual(Layer::function(|x| x.relu()), None);
        let bound = s.model(Layer::sequence([("", bound)]))?;
        assert_fails_with(bound.share().map_err(Into::into), "use Layer::sync_function");

        let mut model = s.model(Layer::linear(2, 2, false))?;
        model.set_optimizer(Optimizer::Sgd { learning_rate: 0.1, momentum: 0.0 })?;
        let weight = model.weight("weight");
        let refused = model.share().unwrap_err();
        assert!(refused.to_string().contains("still refers to weight"));
        let alias = weight.map(|weight| weight.detach());
        let refused = refused.model.share().unwrap_err();
        drop(alias);
        let output = refused.model.forward(&s.ones(&[1, 2])?)?;
        let refused = refused.model.share().unwrap_err();
        output.sum()?.backward()?;
        drop(output);
        refused.model.share()?.close();
        Ok(())
    })
}

#[test]
fn torchscript_is_shared() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("double.pt");
    write_torchscript(&path);
    let model = scope(|s| Ok(s.load_torchscript(&path)?.share()?))?.borrow();
    let serve = move || scope(|s| model.forward(&s.ones(&[1, 3])?)?.item::<f64>());
    assert_eq!(thread::spawn(serve).join().unwrap()?, 6.0);
    Ok(())
}
