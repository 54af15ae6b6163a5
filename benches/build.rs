//! Finds libtorch as any dependent crate would.

fn main() {
    let folder = std::env::var("DEP_TORCHARENA_LIBTORCH_LIB").unwrap();
    println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
}
