use ferrolet_formats::document::{Document, DocumentError, MAX_BYTES, decode};
use proptest::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

fn error_of(text: impl AsRef<[u8]>) -> String {
    Document::parse(text.as_ref()).map_or_else(|error| error.to_string(), |read| format!("read {}", read.value))
}

#[test]
fn scalars_mean_what_they_do_to_kubernetes() {
    for (text, expected) in [
        ("0644", json!(420)),
        ("0o17", json!(15)),
        ("-0x1F", json!(-31)),
        ("089", json!(89)),
        ("1_000", json!(1000)),
        ("1e6", json!(1_000_000)),
        ("2.0", json!(2)),
        (".5", json!(0.5)),
        ("yes", json!(true)),
        ("Off", json!(false)),
        ("~", Value::Null),
        ("", Value::Null),
        ("'yes'", json!("yes")),
        ("!!str 10", json!("10")),
        ("yEs", json!("yEs")),
        ("100m", json!("100m")),
        ("10.0.0.1", json!("10.0.0.1")),
        ("12:30", json!("12:30")),
        ("2024-01-02", json!("2024-01-02")),
        ("inf", json!("inf")),
        ("|\n  a\n  b", json!("a\nb")),
        ("{on: 1, 0x10: 2}", json!({"true": 1, "16": 2})),
    ] {
        assert_eq!(Document::parse(format!("key: {text}").as_bytes()).unwrap().value["key"], expected, "{text}");
    }
}

#[test]
fn every_way_of_saving_gives_the_same_value() {
    let plain = "a:\n- b: |\n    é😀\n";
    let utf16 = |bytes_of: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(bytes_of).collect();
    for bytes in [
        plain.into(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
        format!("---\n# Title\n---\n{}{plain}...\n---\n", "# note\n".repeat(200)).into(),
        "\u{feff}{\r\n\t\"a\":[{\"b\":\t\"\\u00e9\\ud83d\\ude00\\n\"}]\r\n}".into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] as [Vec<u8>; _]
    {
        let document = Document::parse(&bytes).unwrap();
        assert_eq!((document.value, document.warnings), (json!({"a": [{"b": "é😀\n"}]}), vec![]));
    }
}

#[test]
fn aliases_and_merges_expand() {
    let document = Document::parse(b"a: &a {p: 1, q: 2}\nb: {<<: [*a, {p: 9, r: 3}], q: 4}\nc: *a").unwrap();
    assert_eq!(document.value, json!({"a": {"p": 1, "q": 2}, "b": {"p": 1, "q": 4, "r": 3}, "c": {"p": 1, "q": 2}}));
    assert!(document.warnings.is_empty());
}

#[test]
fn what_is_passed_over_is_reported() {
    let document = Document::parse(b"a: 1\na: 2\n---\nb: 3\n").unwrap();
    assert_eq!(document.value, json!({"a": 2}));
    assert_eq!(
        document.warnings,
        [
            "line 2: \"a\" is repeated, and the last one wins",
            "line 3: only the first document is read, and the rest is ignored"
        ]
    );
}

#[test]
fn errors_name_the_line() {
    for text in
        [&b"a: 1\nb: c: d"[..], b"a:\n\tb: 1", b"a: 1\nb: *c", b"a: 1\nb: .inf", b"a: 1\nb: \xe9", b"\na: &a [*a]"]
    {
        assert!(error_of(text).starts_with("line 2: "), "{}", error_of(text));
    }
}

#[test]
fn limits_hold() {
    assert!(matches!(Document::parse(&vec![b' '; MAX_BYTES + 1]), Err(DocumentError::TooLarge)));
    assert_eq!(error_of(format!("{}{}", "[".repeat(99), "]".repeat(99))), "line 1: nested more than 64 levels deep");
    let levels = |item: fn(usize) -> String| (1..99).fold("- &l0 a\n".to_owned(), |text, level| text + &item(level));
    let wide = levels(|level| format!("- &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1));
    assert!(error_of(wide).contains("aliases"));
    assert!(error_of(levels(|level| format!("- &l{level} [*l{}]\n", level - 1))).contains("nested"));
}

#[test]
fn fields_are_found_by_path() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Node {
        size: Option<u8>,
        items: Option<Vec<Node>>,
    }
    let document = Document::parse(b"items:\n- size: 1\n- a.b: 2\n  size: big\nextra: 1\n").unwrap();
    let error = decode::<Node>(&document.value).unwrap_err();
    assert_eq!(error.to_string(), "items[1].size: invalid type: string \"big\", expected u8");
    let lines = [&*error.path, "items[1].a.b", "items[0].absent", "absent"].map(|path| document.line_of(path));
    assert_eq!(lines, [Some(4), Some(3), Some(2), None]);

    let decoded = decode::<Node>(&json!({"extra": 1, "items": [{"size": 1, "sise": 2}]})).unwrap();
    assert_eq!(decoded.value, Node { size: None, items: Some(vec![Node { size: Some(1), items: None }]) });
    assert_eq!(decoded.unknown_fields, ["extra", "items[0].sise"]);
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "\\PC{0,8}|[\\x00-\\x7e]{0,8}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map("\\PC{0,4}", inner, 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn json_reads_as_itself(value in any_json()) {
        for text in [format!("{value}"), format!("{value:#}")] {
            prop_assert_eq!(&Document::parse(text.as_bytes()).unwrap().value, &value);
        }
    }
}
