//! Keeps the manual's table of settings equal to the registry.

use super::{Spec, all};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const HEADER: &str = "| Variable | Hint | Default | Alike on all ranks | Meaning |\n|---|---|---|---|---|\n";

fn row(spec: &Spec) -> String {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let variables = spec.variables.iter().map(|name| code(name)).collect::<Vec<_>>().join(", ");
    let shared = if spec.shared { "yes" } else { "" };
    format!("| {variables} | {} | {} | {shared} |{} |\n", code(spec.hint), code(spec.default), spec.about)
}

#[test]
fn the_manual_lists_every_setting() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let prose = page.split_once(HEADER).expect("the page ends with its table").0;
    let wanted = format!("{prose}{HEADER}{}", all().map(row).collect::<String>());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, wanted).unwrap();
    }
    assert!(page == wanted, "docs/settings.md is out of date; run this test with UPDATE_DOCS=1");
}
