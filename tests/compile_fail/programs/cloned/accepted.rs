use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        let _y = x.copy()?;
        Ok(())
    })
    .unwrap();
}
