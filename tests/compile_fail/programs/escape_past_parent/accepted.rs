use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.nested(|middle| {
            let x = middle.nested(|inner| Ok(inner.escape(inner.zeros(&[2])?)))?;
            Ok(middle.escape(x))
        })?;
        x.sum()?.item::<f64>()
    })
    .unwrap();
}
