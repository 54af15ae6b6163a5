//! Trains a convolutional network on handwritten digits. `make example-digits` runs it.
//!
//! Each line of the file holds 784 pixels from 0 to 255, then the digit.

use std::{env, fs, process::ExitCode};

use torcharena::{
    Error, Kind, Layer, Optimizer, Result, Scope, Tensor, manual_seed, no_grad, scope,
};

const EPOCHS: usize = 5;
const BATCH: i64 = 50;

fn network() -> Layer {
    let pooled = Layer::function(|x| x.relu()?.max_pool2d(2, 2, 0));
    Layer::sequence([
        ("conv1", Layer::conv2d(1, 8, 3, 1, 1, true)),
        ("", pooled.clone()),
        ("conv2", Layer::conv2d(8, 16, 3, 1, 1, true)),
        ("", pooled),
        ("", Layer::function(|x| x.flatten(1))),
        ("classify", Layer::linear(16 * 7 * 7, 10, true)),
    ])
}

/// Returns images and digits, shuffled.
fn read<'s>(s: &Scope<'s, '_>, path: &str) -> Result<(Tensor<'s>, Tensor<'s>)> {
    let text =
        fs::read_to_string(path).map_err(|error| Error::other(format!("{path}: {error}")))?;
    let numbers = text.lines().flat_map(|line| line.split(',')).map(|number| number.trim().parse());
    let numbers: Vec<f32> = numbers
        .collect::<Result<_, _>>()
        .map_err(|error| Error::other(format!("{path}: {error}")))?;
    let count = text.lines().count() as i64;
    s.nested(|inner| {
        let table =
            inner.from_slice(&numbers, &[count, 785])?.index_select(0, &inner.randperm(count)?)?;
        let images = table.narrow(1, 0, 784)?.div_scalar(255.0)?.reshape(&[count, 1, 28, 28])?;
        Ok(inner.escape((images, table.select(1, 784)?.to_kind(Kind::Int64)?)))
    })
}

fn train(path: &str) -> Result<()> {
    manual_seed(0);
    scope(|s| {
        let (images, digits) = read(s, path)?;
        let count = digits.shape()[0];
        let training = count / 5 * 4;
        let mut model = s.model(network())?;
        model.set_optimizer(Optimizer::Adam { learning_rate: 3e-3, weight_decay: 0.0 })?;
        for epoch in 1..=EPOCHS {
            let order = s.randperm(training)?;
            for batch in 0..training / BATCH {
                s.nested_with_limit(64 << 20, |_| {
                    let rows = order.narrow(0, batch * BATCH, BATCH)?;
                    let logits = model.forward(&images.index_select(0, &rows)?)?;
                    logits.cross_entropy(&digits.index_select(0, &rows)?)?.backward()?;
                    model.step()
                })?;
            }
            let logits =
                no_grad(|| model.forward(&images.narrow(0, training, count - training)?))?;
            let is_right =
                logits.argmax(1)?.eq(&digits.narrow(0, training, count - training)?)?;
            let accuracy: f64 = is_right.to_kind(Kind::Float)?.mean()?.item()?;
            println!(
                "epoch {epoch}: accuracy {:.1}%, {} bytes live",
                100.0 * accuracy,
                s.stats().live_bytes
            );
        }
        Ok(())
    })
}

fn main() -> ExitCode {
    let path = env::args().nth(1).ok_or(Error::other("usage: digits FILE.csv"));
    let outcome = path.and_then(|path| train(&path)).inspect_err(|error| eprintln!("{error}"));
    ExitCode::from(u8::from(outcome.is_err()))
}
