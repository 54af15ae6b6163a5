//! Each program that must be rejected has a twin that differs in that one point, and runs.

#[test]
fn the_compiler_rejects_each_misuse_and_accepts_its_twin() {
    // SAFETY: this is the binary's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("LD_LIBRARY_PATH", env!("LIBTORCH_FOLDER")) };
    let programs = trybuild::TestCases::new();
    programs.compile_fail("programs/*/rejected.rs");
    programs.pass("programs/*/accepted.rs");
}
