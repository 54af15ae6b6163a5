use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.zeros(&[2])?.to_vec::<f32>()?;
        Ok(std::thread::scope(|threads| threads.spawn(|| format!("{x:?}")).join().is_ok()))
    })
    .unwrap();
}
