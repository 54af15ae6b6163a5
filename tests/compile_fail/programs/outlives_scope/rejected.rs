use torcharena::scope;

fn main() {
    let _x = scope(|s| s.zeros(&[2])).unwrap();
}
