use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        let _kept = s.keep(x);
        x.sum()?.item::<f64>()
    })
    .unwrap();
}
