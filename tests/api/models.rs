use std::fs;
use std::path::Path;

use torcharena::{Device, Error, Kind, Layer, Optimizer, Result, no_grad, scope, tch};

use crate::assert_fails_with;

const ADAM: Optimizer = Optimizer::Adam { learning_rate: 0.05, weight_decay: 0.0 };

fn network(hidden: i64) -> Layer {
    Layer::sequence([
        ("first", Layer::linear(2, hidden, true)),
        ("norm", Layer::layer_norm(hidden)),
        ("", Layer::function(|x| x.tanh())),
        ("last", Layer::linear(hidden, 2, false)),
    ])
}

/// A TorchScript file for `x @ [[2], [2], [2]]`.
pub fn write_torchscript(path: &Path) {
    let options = (Kind::Float, Device::Cpu);
    let mut forward =
        |x: &[tch::Tensor]| vec![x[0].matmul(&tch::Tensor::full([3, 1], 2.0, options))];
    let example = [tch::Tensor::ones([1, 3], options)];
    tch::CModule::create_by_tracing("Double", "forward", &example, &mut forward)
        .unwrap()
        .save(path)
        .unwrap();
}

#[test]
fn each_optimizer_learns_exclusive_or() -> Result<()> {
    for optimizer in [ADAM, Optimizer::Sgd { learning_rate: 0.1, momentum: 0.9 }] {
        scope(|s| {
            let inputs = s.from_slice(&[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], &[4, 2])?;
            let classes = s.from_slice(&[0i64, 1, 1, 0], &[4])?;
            let mut model = s.model(network(32))?;
            assert_fails_with(model.step(), "set_optimizer");
            model.set_optimizer(optimizer)?;
            for _ in 0..300 {
                model.forward(&inputs)?.cross_entropy(&classes)?.backward()?;
                model.step()?;
            }
            assert_eq!(model.forward(&inputs)?.argmax(1)?.to_vec::<i64>()?, [0, 1, 1, 0]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn optimizer_state_belongs_to_the_model_and_goes_with_it() -> Result<()> {
    const WEIGHTS: usize = 100 * 100 * 4;
    scope(|s| {
        let mut model = s.model(Layer::linear(100, 100, false))?;
        model.set_optimizer(ADAM)?;
        // Room for the gradient, but not for Adam's two moments.
        s.nested_with_limit(2 * WEIGHTS, |step| {
            model.forward(&step.ones(&[1, 100])?)?.sum()?.backward()?;
            model.step()?;
            assert_eq!(step.stats().live_bytes, 0);
            Ok(())
        })?;
        assert_eq!(s.stats().live_bytes, 3 * WEIGHTS);
        model.close();
        assert_eq!(s.stats().live_bytes, 0);
        Ok(())
    })
}

#[test]
fn training_mode_reaches_dropout_and_batch_norm() -> Result<()> {
    scope(|s| {
        let layers = [("norm", Layer::batch_norm(1)), ("", Layer::dropout(1.0))];
        let (mut model, x) = (s.model(Layer::sequence(layers))?, s.full(&[2, 1], 10.0)?);
        assert!(model.forward(&x)?.sum()?.item::<f64>()? > 19.9);
        model.set_training(true)?;
        assert_eq!(model.forward(&x)?.sum()?.item::<f64>()?, 0.0);
        assert_eq!(model.weight("norm.running_mean").unwrap().item::<f32>()?, 1.0);
        Ok(())
    })
}

#[test]
fn saved_weights_load_into_a_model_that_has_escaped() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    scope(|s| {
        let (original, x) = (s.model(network(4))?, s.randn(&[3, 2])?);
        original.save_weights(&path)?;
        let mut copy = s.nested(|inner| Ok(inner.escape(inner.model(network(4))?)))?;
        copy.load_weights(&path)?;
        let names = ["first.bias", "first.weight", "last.weight", "norm.bias", "norm.weight"];
        assert!(copy.weight_names().eq(names));
        assert_eq!(copy.forward(&x)?.to_vec::<f32>()?, original.forward(&x)?.to_vec::<f32>()?);
        Ok(())
    })
}

#[test]
fn a_bad_weights_file_names_the_cause_and_changes_nothing() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    scope(|s| {
        let mut model = s.model(network(4))?;
        let bias = |model: &torcharena::Model| model.weight("first.bias").unwrap().to_vec::<f32>();
        let before = bias(&model)?;
        s.model(network(5))?.save_weights(path("wider"))?;
        s.model(Layer::sequence([("first", Layer::linear(2, 4, true))]))?
            .save_weights(path("partial"))?;
        write_torchscript(&path("script"));
        assert_fails_with(model.load_weights(path("missing")), "missing: No such file");
        assert_fails_with(model.load_weights(folder.path()), "is a folder");
        assert_fails_with(model.load_weights(path("script")), "not a whole safetensors file");
        assert_fails_with(
            model.load_weights(path("wider")),
            "first.bias has the shape [5], but the model needs [4]",
        );
        assert_fails_with(model.load_weights(path("partial")), "no weight named last.weight");
        let whole = fs::read(path("wider")).unwrap();
        for length in 0..whole.len() {
            fs::write(path("cut"), &whole[..length]).unwrap();
            assert_fails_with(model.load_weights(path("cut")), "not a whole safetensors file");
        }
        assert_fails_with(model.save_weights(path("no/folder")), "cannot write");
        assert_eq!(bias(&model)?, before);
        Ok(())
    })
}

#[test]
fn torchscript_runs_and_its_failures_name_the_cause() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    write_torchscript(&path("whole.pt"));
    let whole = fs::read(path("whole.pt")).unwrap();
    fs::write(path("cut.pt"), &whole[..whole.len() / 2]).unwrap();
    fs::write(path("text.pt"), "not a model").unwrap();
    scope(|s| {
        assert_fails_with(s.load_torchscript(path("missing.pt")), "missing.pt: No such file");
        assert_fails_with(
            s.load_torchscript(path("cut.pt")),
            "cut.pt: it is not a whole TorchScript",
        );
        assert!(matches!(s.load_torchscript(path("text.pt")), Err(Error::File { .. })));
        let model = s.load_torchscript(path("whole.pt"))?;
        assert_eq!(no_grad(|| model.forward(&s.ones(&[1, 3])?))?.item::<f64>()?, 6.0);
        s.nested(|inner| {
            assert_fails_with(model.forward(&inner.ones(&[1, 4000])?), "1x4000 and 3x1");
            assert!(inner.stats().live_bytes < 16_000, "the failed call kept its input");
            Ok(())
        })
    })
}

#[test]
fn a_wrong_input_names_the_layer_and_a_repeated_name_is_refused() -> Result<()> {
    scope(|s| {
        let output = s.model(network(4))?.forward(&s.ones(&[1, 3])?);
        assert_fails_with(
            output,
            "in layer first: addmm: mat1 and mat2 shapes cannot be multiplied (1x3",
        );
        let twins = [("a", Layer::linear(1, 1, false)), ("a", Layer::linear(1, 1, false))];
        assert_fails_with(s.model(Layer::sequence(twins)), "a.weight");
        assert_fails_with(s.model(Layer::linear(-1, 1, true)), "negative");
        Ok(())
    })
}
