//! Keeps the tables of `docs/configuration.md` equal to the code's.

use std::{env, fs};

use crate::gates::GATES;
use crate::table::{Class, SECTIONS};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
const MARKER: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p ferrolet-config -->\n";

fn label(class: Class) -> &'static str {
    match class {
        Class::Honoured => "honoured",
        Class::Harmless => "harmless",
        Class::Warned => "warned",
        Class::Refused => "refused",
    }
}

fn code(prefix: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{prefix}{}`", text.replace(',', "`, `")) }
}

fn tables() -> String {
    let mut text = "\n## Settings\n".to_owned();
    for section in SECTIONS {
        text +=
            &format!("\n### {}\n\n| Field | Flag | Default | Class | Notes |\n|---|---|---|---|---|\n", section.title);
        for setting in section.settings {
            let field = code("", setting.field) + if setting.keeps_zero { " †" } else { "" };
            let (flag, default) = (code("--", setting.flag), code("", setting.default));
            text += &format!("| {field} | {flag} | {default} | {} | {} |\n", label(setting.class), setting.note);
        }
    }
    text +=
        "\n## Feature gates\n\nA gate may always be set to its default. The class says what any other value does.\n\n";
    text += "| Default | Class | Notes | Gates |\n|---|---|---|---|\n";
    for gates in GATES {
        let default = gates.default.map_or("", |on| if on { "on" } else { "off" });
        let names = code("", &gates.names.split_whitespace().collect::<Vec<_>>().join(","));
        text += &format!("| {default} | {} | {} | {names} |\n", label(gates.class), gates.note);
    }
    text
}

#[test]
fn the_manual_lists_every_setting_with_its_class() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, written) = page.split_once(MARKER).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, format!("{prose}{MARKER}{}", tables())).unwrap();
    } else {
        assert!(written == tables(), "docs/configuration.md is out of date. {MARKER}");
    }
}
