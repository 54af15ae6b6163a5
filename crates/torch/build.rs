//! With the `linked` feature, compiles the C++ shim against the libtorch that torch-sys found.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "linked")]
    compile_shim();
}

#[cfg(feature = "linked")]
fn compile_shim() {
    use std::{env, path::PathBuf, process::Command};

    println!("cargo:rerun-if-changed=shim");
    // torch-sys names no library when it is built for documentation alone.
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else { return };
    let mut headers =
        vec![lib.with_file_name("include"), lib.with_file_name("include/torch/csrc/api/include")];
    let mut sources = vec![
        "allocator",
        "card",
        "cuda",
        "loan",
        "paging",
        "recovery",
        "rollback",
        "tensor",
        "operator",
    ];
    if cfg!(feature = "interop") {
        println!("cargo:rerun-if-env-changed=PYO3_PYTHON");
        let python = env::var_os("PYO3_PYTHON").unwrap_or_else(|| "python3".into());
        let folder = Command::new(&python)
            .args(["-c", "import sysconfig; print(sysconfig.get_path('include'), end='')"])
            .output()
            .unwrap_or_else(|error| panic!("cannot run {python:?} to find its headers: {error}"));
        headers.push(String::from_utf8_lossy(&folder.stdout).into_owned().into());
        sources.push("interop");
    }

    let mut shim = cc::Build::new();
    shim.cpp(true).std("c++20").debug(false).flag("-fvisibility=hidden");
    // As libtorch was built. Without it, some of its classes would have other fields here.
    shim.define("NDEBUG", None);
    for folder in headers {
        // Warnings in other projects' headers are not ours to act on.
        shim.flag("-isystem").flag(folder);
    }
    shim.files(sources.iter().map(|name| format!("shim/{name}.cpp"))).compile("torcharena_shim");
    if cfg!(feature = "interop") {
        println!("cargo:rustc-link-lib=torch_python");
    }
}
