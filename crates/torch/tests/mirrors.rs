//! Each struct that crosses into C or C++ has the same fields as its twin, in order and in size.
//!
//! Both sides are laid out by C's rules, so that gives them the same offsets.

use std::fs;
use std::path::{Path, PathBuf};

use torcharena_core::budget::{AccountId, Device};

/// Names and sizes.
type Fields = Vec<(String, usize)>;

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The text between the first pair of braces, without comments.
fn body(text: &str) -> String {
    let code: String = text.lines().map(|line| line.split("//").next().unwrap()).collect();
    code.split(['{', '}']).nth(1).unwrap().into()
}

fn last_word(text: &str) -> String {
    text.trim().rsplit([' ', '*']).next().unwrap().into()
}

/// A type that is not known here fails the test.
fn size(kind: &str) -> usize {
    let pointers = ["*", "&", "fn(", "Py<", "Option<Native<"];
    match kind.trim() {
        "bool" | "i8" | "u8" | "int8_t" | "uint8_t" => 1,
        "i32" | "c_int" | "int" | "int32_t" => 4,
        "u64" | "usize" | "uint64_t" | "size_t" => 8,
        "Kernel" | "Raise" => size_of::<fn()>(),
        "AccountId" => size_of::<AccountId>(),
        "Device" => size_of::<Device>(),
        _ if pointers.iter().any(|sign| kind.contains(sign)) => size_of::<&u8>(),
        _ => panic!("the size of `{kind}` is not known"),
    }
}

fn rust_fields(body: &str) -> Fields {
    // The other commas are among a function's parameters.
    let fields = body.split(',').filter_map(|field| field.split_once(": "));
    fields.map(|(name, kind)| (last_word(name), size(kind))).collect()
}

fn c_fields(body: &str) -> Fields {
    let mut fields = Fields::new();
    for declaration in body.split(';').map(str::trim).filter(|text| !text.is_empty()) {
        if let Some((_, function)) = declaration.split_once("(*") {
            fields.push((function.split(')').next().unwrap().into(), size_of::<fn()>()));
            continue;
        }
        let (kind, _) = declaration.split(',').next().unwrap().rsplit_once(' ').unwrap();
        for name in declaration.split(',') {
            fields.push((last_word(name), size(if name.contains('*') { "*" } else { kind })));
        }
    }
    fields
}

/// `rust` follows the words "Mirrors `name`". Gives its fields, and those of `name` in `c`.
fn both_sides(rust: &str, name: &str, c: &str) -> (Fields, Fields) {
    let start = c.find(&format!("struct {name} {{")).unwrap_or_else(|| panic!("no struct {name}"));
    (rust_fields(&body(rust)), c_fields(&body(&c[start..])))
}

#[test]
fn each_shared_struct_has_the_fields_of_its_twin() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let all = ["torch/src", "torch/shim", "python/src/cpython"]
        .map(|it| files(&crates.join(it)))
        .concat();
    let all = [all, vec![crates.join("core/src/pager/operators.rs")]].concat();
    let mut compared = 0;
    for path in all.iter().filter(|path| path.extension().is_some_and(|end| end == "rs")) {
        let text = fs::read_to_string(path).unwrap();
        // NumPy declares its own, and the hook's probe tries those on the real library.
        let shared = text.matches("#[repr(C)]").count() - text.matches("/// NumPy's `Py").count();
        assert_eq!(text.matches("/// Mirrors `").count(), shared, "a type in {path:?} has no twin");
        for rust in text.split("/// Mirrors `").skip(1) {
            let (name, rest) = rust.split_once("` in ").unwrap();
            let file = rest.split_whitespace().next().unwrap().trim_end_matches(['.', ',', ':']);
            let twin = all.iter().find(|path| path.ends_with(file)).unwrap();
            let (ours, theirs) = both_sides(rust, name, &fs::read_to_string(twin).unwrap());
            assert!(!ours.is_empty(), "{name}");
            assert_eq!(ours, theirs, "{name}");
            compared += 1;
        }
    }
    assert!(compared > 0);
}

#[test]
fn that_comparison_sees_names_order_and_sizes() {
    let rust = "#[repr(C)] struct A { pub a: usize, b: i32, c: extern fn(u8, u8), }";
    let agrees = |fields: &str| {
        let (ours, theirs) = both_sides(rust, "A", &format!("struct A {{ {fields} }};"));
        ours == theirs
    };
    assert!(agrees("const void* a; int b; void (*c)(uint8_t, uint8_t);"));
    assert!(!agrees("const void* a; int d; void (*c)(uint8_t, uint8_t);"));
    assert!(!agrees("int b; const void* a; void (*c)(uint8_t, uint8_t);"));
    assert!(!agrees("const void* a; size_t b; void (*c)(uint8_t, uint8_t);"));
    assert!(!agrees("const void* a; int b;"));
}
