use torcharena::scope;

fn main() {
    scope(|s| {
        let work = || s.zeros(&[2]).map(drop);
        let _x = s.ones(&[2])?;
        std::thread::scope(|threads| threads.spawn(work).join().unwrap())
    })
    .unwrap();
}
