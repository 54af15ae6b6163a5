//! Compiles the readers of the interpreter's internals for the Python that we are built for.

use std::env;
use std::process::Command;

fn main() {
    let sources = ["src/cpython/at_exit.c", "src/cpython/frames.c"];
    sources.iter().for_each(|source| println!("cargo:rerun-if-changed={source}"));
    println!("cargo:rerun-if-env-changed=PYO3_PYTHON");

    let python = env::var_os("PYO3_PYTHON").unwrap_or_else(|| "python3".into());
    let headers = Command::new(&python)
        .args(["-c", "import sysconfig; print(sysconfig.get_path('include'), end='')"])
        .output()
        .unwrap_or_else(|error| panic!("cannot run {python:?} to find Python's headers: {error}"));
    cc::Build::new()
        .files(sources)
        .flags(["-isystem", &String::from_utf8_lossy(&headers.stdout), "-fvisibility=hidden"])
        .define("NDEBUG", None)
        .compile("torcharena_frames");
}
