//! Holds the import rules of `src/`.
//!
//! The top-level modules form no cycle, and neither do the direct children of any of them. The items
//! that a `mod.rs` defines count as one more child. An import through a re-export counts against the
//! module that defines the item, and `#[cfg(test)]` code is exempt.

mod rules;
mod tree;

use rules::{Layer, cycles, forbidden_imports};
use tree::Tree;

/// What each top-level module may import, lowest first. An entry is a module, or a path inside one.
#[rustfmt::skip]
const LAYERS: &[Layer] = &[
    ("escape", ""),
    ("table", "escape"),
    ("log_text", ""),
    ("log_throttle", ""),
    ("log_levels", ""),
    ("fuzz_input", ""),
    ("safety_rule", ""),
    ("runtime", "log_throttle"),
    ("protocol", "fuzz_input"),
    ("security", "fuzz_input"),
    ("config", "fuzz_input protocol security"),
    ("clock", "safety_rule runtime protocol"),
    ("storage", "safety_rule log_throttle fuzz_input runtime protocol config clock"),
    ("metadata", "safety_rule log_throttle protocol security config"),
    ("remote", "safety_rule runtime protocol config storage metadata"),
    ("replication", "safety_rule runtime protocol storage metadata"),
    ("quorum", "log_throttle fuzz_input runtime protocol security config clock storage metadata"),
    ("coordinator", "safety_rule log_text log_throttle fuzz_input protocol security config metadata"),
    // The simulator runs `partition`, so it may use no socket, shard, ring or timer of `runtime`.
    ("partition", "safety_rule log_text log_throttle runtime::disk runtime::sync runtime::gather runtime::race \
                   protocol config clock storage metadata remote replication coordinator"),
    ("server", "escape log_levels log_text log_throttle runtime protocol security config clock storage metadata remote \
                replication quorum coordinator partition"),
    ("http", "escape log_text log_throttle runtime protocol config security clock storage metadata \
              quorum coordinator partition server"),
    ("broker", "runtime protocol security config storage metadata remote quorum partition server http"),
    ("migrate", "fuzz_input runtime protocol security config storage metadata quorum"),
    ("client", "escape protocol security config"),
    ("tools", "fuzz_input runtime::timer protocol coordinator::group client"),
    ("console", "runtime::timer protocol security client tools"),
    ("load", "escape table runtime protocol config client tools"),
    ("cli", "escape table log_levels runtime protocol security config storage metadata quorum coordinator \
             partition broker migrate client tools console load"),
    ("fuzz", "fuzz_input protocol security config storage remote quorum coordinator migrate tools"),
];

fn source() -> Tree {
    let src = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
    Tree::parse(&|name| std::fs::read_to_string(format!("{src}/{name}")).ok())
}

fn made_up(files: &[(&str, &str)]) -> Tree {
    Tree::parse(&|name| Some(files.iter().find(|it| it.0 == name)?.1.to_owned()))
}

#[track_caller]
fn assert_none(reports: impl IntoIterator<Item = String>) {
    let reports = Vec::from_iter(reports);
    assert!(reports.is_empty(), "\n{}", reports.join("\n"));
}

#[test]
fn no_modules_import_each_other() {
    assert_none(cycles(&source()));
}

#[test]
fn each_module_imports_only_what_its_layer_allows() {
    assert_none(forbidden_imports(&source(), LAYERS));
}

#[test]
fn layers_allow_only_lower_layers() {
    for (index, (name, allowed)) in LAYERS.iter().enumerate() {
        for path in allowed.split_whitespace() {
            let is_lower = |lower: &Layer| path.split("::").next() == Some(lower.0);
            assert!(LAYERS[..index].iter().any(is_lower), "{name}: {path}");
        }
    }
}

/// `b` imports `a`, and `a` has the given source.
fn cycles_with(a: &str) -> Vec<String> {
    cycles(&made_up(&[
        ("lib.rs", "mod a; wrapped! { mod b; } pub use b::B as C;"),
        ("a.rs", &format!("pub struct A; {a}")),
        ("b/mod.rs", "mod inner; pub use inner::*;"),
        ("b/inner.rs", "use crate::a::A; pub struct B;"),
    ]))
}

#[test]
fn a_cycle_is_found_however_the_import_is_written() {
    let expected = "cycle in crate: a -> b -> a\n    \
                    src/a.rs imports b::inner::B\n    \
                    src/b/inner.rs imports a::A";
    for import in [
        "use crate::b::B;",
        "use super::{b::{B as Other}};",
        "use crate::C;",
        "pub use crate::b::B;",
        "fn f() { use crate::b::B; }",
        "fn f(_: Vec<self::super::b::B>) {}",
        "fn f() { assert!(matches!(x, Y { field: crate::b::B })); }",
        "macro_rules! m { () => { $crate::b::B }; }",
        "mod nested { type T = super::super::b::B; }",
        "#[cfg(any(test, unix))] use crate::b::B;",
    ] {
        assert_eq!(cycles_with(import), [expected], "{import}");
    }
}

#[test]
fn tests_comments_and_variables_make_no_cycle() {
    for source in [
        "#[cfg(test)] use crate::b::B;",
        "#[cfg(test)] mod tests;",
        "impl A { #[cfg(test)] fn f(_: crate::b::B) {} }",
        "/// See [`crate::b::B`].\nfn f(b: u8) -> u8 { b }",
    ] {
        assert_none(cycles_with(source));
    }
}

#[test]
fn a_parent_is_in_a_cycle_only_through_items_of_its_own() {
    let with_parent = |items: &str, y: &str| {
        let parent = format!("mod x; mod y; pub use x::X; pub use y::Y; {items}");
        let found = cycles(&made_up(&[
            ("lib.rs", "mod a;"),
            ("a/mod.rs", &parent),
            ("a/x.rs", "use super::Y; pub struct X;"),
            ("a/y.rs", &format!("pub struct Y; {y}")),
        ]));
        Vec::from_iter(
            found
                .iter()
                .flat_map(|it| it.lines().next())
                .map(String::from),
        )
    };
    assert_none(with_parent("struct P;", "use super::P;"));
    let through_re_export = with_parent("", "use super::X;");
    assert_eq!(through_re_export, ["cycle in a: x -> y -> x"]);
    let through_item = with_parent("struct P(X);", "use super::P;");
    assert_eq!(through_item, ["cycle in a: mod.rs -> x -> y -> mod.rs"]);
}

#[test]
fn a_layer_can_allow_part_of_a_module() {
    let low =
        "mod disk { pub struct Disk; } mod net { pub fn dial() {} } pub use {disk::*, net::*};";
    let high = "use crate::low::{self, Disk}; fn f() { low::dial() }";
    let tree = made_up(&[
        ("lib.rs", "mod low; mod high; mod new {}"),
        ("low.rs", low),
        ("high.rs", high),
    ]);
    let found = forbidden_imports(&tree, &[("low", ""), ("high", "low::disk")]);
    let expected = ["new has no layer", "src/high.rs imports low::net::dial"];
    assert_eq!(Vec::from_iter(found), expected);
}
