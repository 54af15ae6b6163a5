use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        x.close();
        x.sum()?.item::<f64>()
    })
    .unwrap();
}
