use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?;
        Ok(unsafe { x.raw() }.numel())
    })
    .unwrap();
}
