//! The rules for names of Kubernetes objects, label keys and label values.

/// A name that breaks its rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} must be {rule}")]
pub struct NameError {
    name: String,
    rule: &'static str,
}

/// Checks an RFC 1123 label: the name of a namespace, container or volume.
pub fn dns_label(name: &str) -> Result<(), NameError> {
    let rule = "1 to 63 lower-case letters, digits or '-', with a letter or digit at each end";
    check(name, name.len() <= 63 && is_word(name, is_lower_alphanumeric, b"-"), rule)
}

/// Checks an RFC 1123 subdomain: the name of a pod or node.
pub fn dns_subdomain(name: &str) -> Result<(), NameError> {
    let rule = "1 to 253 lower-case letters, digits, '-' or '.', with a letter or digit at each end of each part";
    check(name, name.len() <= 253 && name.split('.').all(|part| is_word(part, is_lower_alphanumeric, b"-")), rule)
}

/// Checks a qualified name: the key of a label, annotation or taint, or the name of a resource.
pub fn qualified_name(name: &str) -> Result<(), NameError> {
    let rule = "an optional DNS subdomain and '/', then 1 to 63 letters, digits, '-', '_' or '.', \
                with a letter or digit at each end";
    let valid = match name.split_once('/') {
        Some((prefix, rest)) => dns_subdomain(prefix).is_ok() && is_label_word(rest),
        None => is_label_word(name),
    };
    check(name, valid, rule)
}

/// Checks the value of a label or taint.
pub fn label_value(value: &str) -> Result<(), NameError> {
    let rule = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";
    check(value, value.is_empty() || is_label_word(value), rule)
}

fn check(name: &str, valid: bool, rule: &'static str) -> Result<(), NameError> {
    if valid { Ok(()) } else { Err(NameError { name: name.to_owned(), rule }) }
}

fn is_label_word(text: &str) -> bool {
    text.len() <= 63 && is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

pub(crate) fn is_lower_alphanumeric(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

/// Whether `text` starts and ends with a letter, and holds only letters and `joiners`.
pub(crate) fn is_word(text: &str, is_letter: fn(&u8) -> bool, joiners: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(is_letter)
        && bytes.last().is_some_and(is_letter)
        && bytes.iter().all(|byte| is_letter(byte) || joiners.contains(byte))
}
