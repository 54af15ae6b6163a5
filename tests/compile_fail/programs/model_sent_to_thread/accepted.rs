use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let model = s.keep(s.model(Layer::linear(2, 2, true))?).share()?.borrow();
        std::thread::spawn(move || drop(model)).join().unwrap();
        Ok(())
    })
    .unwrap();
}
