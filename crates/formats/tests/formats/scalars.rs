use std::time::Duration;

use ferrolet_formats::{DurationError, GoDuration, ImageRef, Quantity, fnv1a32, go_quote, names};
use proptest::prelude::*;
use serde_json::json;

#[test]
fn quantities_are_exact_and_print_canonically() {
    for (text, canonical, value, milli) in [
        ("0Gi", "0", 0, 0),
        ("100m", "100m", 1, 100),
        ("0.1", "100m", 1, 100),
        (".5", "500m", 1, 500),
        ("+5.", "5", 5, 5000),
        ("-1.5", "-1500m", -2, -1500),
        ("1000", "1k", 1000, 1_000_000),
        ("1024", "1024", 1024, 1_024_000),
        ("1.5Gi", "1536Mi", 1_610_612_736, 1_610_612_736_000),
        ("0.5Ki", "512", 512, 512_000),
        ("1.1Ki", "1126400m", 1127, 1_126_400),
        ("12e6", "12e6", 12_000_000, 12_000_000_000),
        ("1E4", "10e3", 10_000, 10_000_000),
        ("1e-3", "1e-3", 1, 1),
        ("0.0000000001", "1n", 1, 1),
        ("1e-2000000000", "1e-9", 1, 1),
        ("9007199254740993", "9007199254740993", 9_007_199_254_740_993, 9_007_199_254_740_993_000),
        ("1E", "1E", 1_000_000_000_000_000_000, i64::MAX),
        ("-100E", "-100E", i64::MIN, i64::MIN),
        ("16Ei", "9223372036854775807", i64::MAX, i64::MAX),
    ] {
        let quantity = Quantity::parse(text).unwrap();
        assert_eq!((&*quantity.to_string(), quantity.value(), quantity.milli()), (canonical, value, milli), "{text}");
    }
    assert_eq!(Quantity::parse("1e2000000000").unwrap().value(), i64::MAX);
    for bad in ["", ".", "Mi", "1K", "1MB", "1 Mi", "1mi", "1e", "1e1.5", "1.1.1", "--1", "1,5", "１"] {
        assert!(Quantity::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn quantities_compare_and_add_by_value() {
    assert_eq!(Quantity::binary(1024), Quantity::decimal(1024));
    assert!(Quantity::from_milli(999) < Quantity::decimal(1));
    assert_eq!(Quantity::default().saturating_add(Quantity::binary(2048)).to_string(), "2Ki");
    assert_eq!(Quantity::decimal(2).saturating_sub(Quantity::from_milli(100)).to_string(), "1900m");
    assert_eq!(Quantity::parse("100u").unwrap().rounded_to_milli().to_string(), "1m");
    let read: Vec<Quantity> = serde_json::from_value(json!(["1024Mi", 2, 0.25])).unwrap();
    assert_eq!(json!(read), json!(["1Gi", "2", "250m"]));
}

#[test]
fn durations_read_and_print_as_in_go() {
    for (text, printed) in [
        ("0", "0s"),
        ("-0s", "0s"),
        ("90s", "1m30s"),
        ("5m", "5m0s"),
        ("1.5h", "1h30m0s"),
        ("4h", "4h0m0s"),
        (".1s", "100ms"),
        ("1500us", "1.5ms"),
        ("1001ns", "1.001µs"),
        ("10ns", "10ns"),
        ("1m0.25s", "1m0.25s"),
    ] {
        assert_eq!(text.parse::<GoDuration>().unwrap().to_string(), printed);
    }
    for bad in ["", "5", "s", ".s", "1d", "1 s", "1s5", "3000000h"] {
        assert_eq!(bad.parse::<GoDuration>(), Err(DurationError::Malformed(bad.into())));
    }
    assert_eq!("-1s".parse::<GoDuration>(), Err(DurationError::Negative("-1s".into())));
}

#[test]
fn image_names_are_normalised() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    for (image, full) in [
        ("nginx", "docker.io/library/nginx"),
        ("index.docker.io/nginx:1.2_A", "docker.io/library/nginx:1.2_A"),
        ("team/a__b--c.d", "docker.io/team/a__b--c.d"),
        ("localhost/app", "localhost/app"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("Registry/app", "Registry/app"),
        ("[fd00::1]:5000/a/b:c", "[fd00::1]:5000/a/b:c"),
    ] {
        assert_eq!(ImageRef::parse(image).unwrap().to_string(), full);
    }
    let image = ImageRef::parse(&format!("r.example:443/a/b:v1@{digest}")).unwrap();
    let parts = (image.registry(), image.repository(), image.tag(), image.digest());
    assert_eq!(parts, ("r.example:443", "a/b", Some("v1"), Some(&*digest)));

    assert_eq!(ImageRef::with_default_tag("r.example:443/a").unwrap(), "r.example:443/a:latest");
    for pinned in ["a:1".to_owned(), format!("a@{digest}")] {
        assert_eq!(ImageRef::with_default_tag(&pinned).unwrap(), pinned);
    }
}

#[test]
fn bad_image_names_get_the_kubelets_words() {
    let (hex, format) = ("ab".repeat(32), "invalid reference format");
    for (image, cause) in [
        ("", format),
        ("a b", format),
        ("a:", format),
        ("a:-b", format),
        ("a..b", format),
        ("a/../b", format),
        ("http://host/a", format),
        ("a@sha256:abc", format),
        ("Nginx:1", "invalid reference format: repository name (library/Nginx) must be lowercase"),
        (&hex, &format!("invalid repository name ({hex}), cannot specify 64-byte hexadecimal strings")),
        (&"z".repeat(250), "repository name must not be more than 255 characters"),
        (&format!("a@sha512:{hex}"), "invalid checksum digest length"),
        (&format!("a@sha256:{}", hex.to_uppercase()), "invalid checksum digest format"),
        (&format!("a@md5:{hex}"), "unsupported digest algorithm"),
    ] {
        let error = ImageRef::parse(image).unwrap_err().to_string();
        assert_eq!(error, format!("couldn't parse image name \"{image}\": {cause}"));
    }
}

#[test]
fn names_follow_their_rules() {
    let long = "a".repeat(64);
    for (name, expected) in [
        ("a-1", [true, true, true, true]),
        ("a.b", [false, true, true, true]),
        ("A_b", [false, false, true, true]),
        ("example.com/A", [false, false, true, false]),
        ("", [false, false, false, true]),
        (&long, [false, true, false, false]),
        ("a..b", [false, false, true, true]),
        ("-a", [false; 4]),
        ("../a", [false; 4]),
        ("a/b/c", [false; 4]),
    ] {
        let rules = [names::dns_label, names::dns_subdomain, names::qualified_name, names::label_value];
        assert_eq!(rules.map(|rule| rule(name).is_ok()), expected, "{name}");
    }
}

#[test]
fn quoting_and_hashing_match_go() {
    assert_eq!(go_quote("a'\"\\\n\t\x07\0\x7f"), r#""a'\"\\\n\t\a\x00\x7f""#);
    assert_eq!(go_quote("\u{301}é☺\u{a0}\u{feff}\u{10ffff}"), "\"\u{301}é☺\\u00a0\\ufeff\\U0010ffff\"");
    assert_eq!([fnv1a32(b""), fnv1a32(b"a"), fnv1a32(b"foobar")], [0x811c_9dc5, 0xe40c_292c, 0xbf9c_f968]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_printed_quantity_reads_back(text in "-?[0-9]{1,9}(\\.[0-9]{1,12})?([numkMGTPE]|[KMGTPE]i|e-?[0-9])?") {
        let quantity = Quantity::parse(&text).unwrap();
        prop_assert_eq!(Quantity::parse(&quantity.to_string()), Ok(quantity));
    }

    #[test]
    fn a_printed_duration_reads_back(nanos in 0..u64::MAX / 2, shift in 0..63) {
        let duration = GoDuration(Duration::from_nanos(nanos >> shift));
        prop_assert_eq!(duration.to_string().parse(), Ok(duration));
    }

    #[test]
    fn a_normalised_image_name_reads_back(text in "[abB1é./:_-]{1,8}") {
        if let Ok(image) = ImageRef::parse(&text) {
            prop_assert_eq!(ImageRef::parse(&image.to_string()), Ok(image));
        }
    }
}
