use torcharena::scope;

fn main() {
    scope(|s| {
        let model = s.model(torcharena::Layer::linear(2, 2, true))?;
        model.close();
        model.close();
        Ok(())
    })
    .unwrap();
}
