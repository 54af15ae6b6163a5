use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        Ok(x.raw().numel())
    })
    .unwrap();
}
