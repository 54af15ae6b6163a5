use torcharena::scope;

fn main() {
    let mut all = Vec::new();
    scope(|s| {
        let x = s.zeros(&[2])?;
        all.push(s.keep(x));
        Ok(())
    })
    .unwrap();
}
