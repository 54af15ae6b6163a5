use torcharena::scope;

fn main() {
    let _x = scope(|s| Ok(s.keep(s.zeros(&[2])?))).unwrap();
}
