use torcharena::scope;

fn main() {
    scope(|s| {
        let resource = s.keep(s.resource(std::ptr::dangling_mut::<u8>(), 0, |_| ())?);
        std::thread::spawn(move || resource.close());
        Ok(())
    })
    .unwrap();
}
