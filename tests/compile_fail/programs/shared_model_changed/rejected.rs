use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let model = s.model(Layer::linear(2, 2, true))?;
        model.share()?.borrow().set_training(false)?;
        Ok(())
    })
    .unwrap();
}
