use torcharena::scope;

fn main() {
    scope(|s| {
        let x = s.keep(s.zeros(&[2])?).into_sendable()?;
        std::thread::spawn(move || drop(x)).join().unwrap();
        Ok(())
    })
    .unwrap();
}
