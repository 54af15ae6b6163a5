//! Runs ResNet-18 on pretrained weights, and compares the result with Python's.
//! `make example-resnet18` fetches the weights, computes the reference, and runs this.

use std::{env, process::ExitCode};

use torcharena::{Error, Layer, Result, no_grad, scope, tch};

fn block(inputs: i64, outputs: i64, stride: i64) -> Layer {
    let body = Layer::sequence([
        ("conv1", Layer::conv2d(inputs, outputs, 3, stride, 1, false)),
        ("bn1", Layer::batch_norm(outputs)),
        ("", Layer::function(|x| x.relu())),
        ("conv2", Layer::conv2d(outputs, outputs, 3, 1, 1, false)),
        ("bn2", Layer::batch_norm(outputs)),
    ]);
    let shortcut = (stride > 1).then(|| {
        Layer::sequence([
            ("downsample.0", Layer::conv2d(inputs, outputs, 1, stride, 0, false)),
            ("downsample.1", Layer::batch_norm(outputs)),
        ])
    });
    Layer::sequence([("", Layer::residual(body, shortcut)), ("", Layer::function(|x| x.relu()))])
}

fn resnet18() -> Layer {
    let stage = |inputs, outputs, stride| {
        Layer::sequence([("0", block(inputs, outputs, stride)), ("1", block(outputs, outputs, 1))])
    };
    Layer::sequence([
        ("conv1", Layer::conv2d(3, 64, 7, 2, 3, false)),
        ("bn1", Layer::batch_norm(64)),
        ("", Layer::function(|x| x.relu()?.max_pool2d(3, 2, 1))),
        ("layer1", stage(64, 64, 1)),
        ("layer2", stage(64, 128, 2)),
        ("layer3", stage(128, 256, 2)),
        ("layer4", stage(256, 512, 2)),
        ("", Layer::function(|x| x.adaptive_avg_pool2d(1, 1)?.flatten(1))),
        ("fc", Layer::linear(512, 1000, true)),
    ])
}

fn compare(folder: &str) -> Result<()> {
    scope(|s| {
        let mut model = s.model(resnet18())?;
        model.load_weights(format!("{folder}/resnet18.safetensors"))?;
        let read =
            |name| tch::Tensor::read_npy(format!("{folder}/{name}.npy")).map(|it| s.adopt(it));
        let (photo, expected) = (read("photo")?, read("logits")?);
        let logits = no_grad(|| model.forward(&photo))?;
        let difference: f64 = logits.sub(&expected)?.abs()?.max()?.item()?;
        println!(
            "class {}; largest difference from Python: {difference:e}",
            logits.argmax(1)?.item::<i64>()?
        );
        if difference < 1e-4 { Ok(()) } else { Err(Error::other("the outputs differ")) }
    })
}

fn main() -> ExitCode {
    let folder = env::args().nth(1).ok_or(Error::other("usage: resnet18 FOLDER"));
    let outcome =
        folder.and_then(|folder| compare(&folder)).inspect_err(|error| eprintln!("{error}"));
    ExitCode::from(u8::from(outcome.is_err()))
}
