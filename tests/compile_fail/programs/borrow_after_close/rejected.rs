use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let served = s.model(Layer::linear(2, 2, true))?.share()?;
        served.close();
        let model = served.borrow();
        model.forward(&s.ones(&[2])?)?;
        Ok(())
    })
    .unwrap();
}
