use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let mut model = s.model(Layer::linear(2, 2, true))?;
        model.set_training(false)?;
        model.share()?.borrow();
        Ok(())
    })
    .unwrap();
}
