use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.nested(|inner| Ok(s.escape(inner.zeros(&[2])?)))?;
        x.sum()?.item::<f64>()
    })
    .unwrap();
}
