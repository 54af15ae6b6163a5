//! Compiles the C++ shim against the libtorch that torch-sys found.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo:rerun-if-changed=src/sys/shim");
    // torch-sys names no library when it is built for documentation alone.
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else { return };
    let include = lib.with_file_name("include");
    let has_interop = env::var_os("CARGO_FEATURE_INTEROP").is_some();

    let mut shim = cc::Build::new();
    shim.cpp(true).std("c++20").debug(false).flag("-fvisibility=hidden");
    system_include(&mut shim, &include);
    system_include(&mut shim, &include.join("torch/csrc/api/include"));
    let mut sources = vec!["allocator", "cuda", "loan", "tensor", "operator"];
    if has_interop {
        system_include(&mut shim, &python_include());
        sources.push("interop");
    }
    shim.files(sources.iter().map(|name| format!("src/sys/shim/{name}.cpp")));
    shim.compile("torcharena_shim");

    if has_interop {
        println!("cargo:rustc-link-lib=torch_python");
    }
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    // Dependents read this as DEP_TORCHARENA_LIBTORCH_LIB.
    println!("cargo:libtorch_lib={}", lib.display());
}

/// Warnings in other projects' headers are not ours to act on.
fn system_include(build: &mut cc::Build, folder: &Path) {
    build.flag("-isystem").flag(folder);
}

fn python_include() -> PathBuf {
    println!("cargo:rerun-if-env-changed=PYO3_PYTHON");
    let python = env::var_os("PYO3_PYTHON").unwrap_or_else(|| "python3".into());
    let output = Command::new(&python)
        .args(["-c", "import sysconfig; print(sysconfig.get_path('include'), end='')"])
        .output()
        .unwrap_or_else(|error| panic!("cannot run {python:?} to find Python's headers: {error}"));
    String::from_utf8_lossy(&output.stdout).into_owned().into()
}
