use torcharena::scope;

fn main() {
    scope(|s| {
        let work = || scope(|own| own.zeros(&[2]).map(drop));
        let _x = s.ones(&[2])?;
        std::thread::scope(|threads| threads.spawn(work).join().unwrap())
    })
    .unwrap();
}
