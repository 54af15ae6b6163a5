//! Tells this package's programs, and its dependents, where torch-sys found libtorch.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    // torch-sys names no library when it is built for documentation alone.
    if let Ok(folder) = std::env::var("DEP_TCH_LIBTORCH_LIB") {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
        // Dependents read this as DEP_TORCHARENA_LIBTORCH_LIB.
        println!("cargo:libtorch_lib={folder}");
    }
}
