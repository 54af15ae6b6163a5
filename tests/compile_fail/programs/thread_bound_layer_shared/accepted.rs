use torcharena::{Layer, scope};

fn main() {
    scope(|s| {
        let calls = std::sync::Arc::new(());
        let layer = Layer::sync_function(move |x| {
            drop(calls.clone());
            x.relu()
        });
        s.model(layer)?.share()?.close();
        Ok(())
    })
    .unwrap();
}
