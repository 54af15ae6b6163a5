use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let served = s.model(Layer::linear(2, 2, true))?.share()?;
        let model = served.borrow();
        served.close();
        model.forward(&s.ones(&[2])?)?;
        Ok(())
    })
    .unwrap();
}
