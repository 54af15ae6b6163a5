//! The compiler rejects each misuse in `programs.rs` with the error marked there, and accepts its
//! twin. The types are private, so the programs are compiled as a module of the extension.

use std::collections::BTreeSet;
use std::process::Command;

const PROGRAMS: &str = "private/programs.rs:";

/// Whether the extension compiles with this half of the programs, and the messages.
fn compile(half: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["rustc", "--lib", "--profile=check", "--message-format=short", "--color=never"])
        .args(["--", "--cfg=misuse", &format!("--cfg=misuse=\"{half}\"")])
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into())
}

/// `error[E0277]`, or for an error that has no code, `error: ` and its first word.
fn kind(error: &str) -> String {
    match error.split_once(']') {
        Some((code, _)) if error.starts_with("error[") => format!("{code}]"),
        _ => error.split(' ').take(2).collect::<Vec<_>>().join(" "),
    }
}

#[test]
fn the_compiler_accepts_each_twin() {
    let (compiles, messages) = compile("accepted");
    assert!(compiles, "{messages}");
}

#[test]
fn the_compiler_rejects_each_misuse() {
    let mark = |(number, line): (usize, &str)| {
        line.find("// error").map(|start| (number, kind(&line[start + "// ".len()..])))
    };
    let marked: BTreeSet<_> =
        (1..).zip(include_str!("programs.rs").lines()).filter_map(mark).collect();
    let (compiles, messages) = compile("rejected");
    // A message reads `path:line:column: error[code]: text`.
    let error = |message: &str| {
        let (place, text) = message.split_once(PROGRAMS)?.1.split_once(": ")?;
        let number = place.split(':').next()?.parse().ok()?;
        text.starts_with("error").then(|| (number, kind(text)))
    };
    assert!(!compiles);
    assert_eq!(messages.lines().filter_map(error).collect::<BTreeSet<_>>(), marked, "{messages}");
}
