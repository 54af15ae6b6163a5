use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        let sum = x.sum()?;
        x.close();
        sum.item::<f64>()
    })
    .unwrap();
}
