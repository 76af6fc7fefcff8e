//! Paths of objects and collections. Names are escaped, so a name can never reach another object.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// An object of the core group: `core("pods", Some("default"), "web")`.
pub fn core(resource: &str, namespace: Option<&str>, name: &str) -> String {
    with_segment(core_collection(resource, namespace), name)
}

/// A collection of the core group, in one namespace or in all.
pub fn core_collection(resource: &str, namespace: Option<&str>) -> String {
    collection("/api/v1".to_owned(), resource, namespace)
}

/// An object of a named group: `grouped("coordination.k8s.io/v1", "leases", Some("kube-node-lease"), "node-1")`.
pub fn grouped(group_version: &str, resource: &str, namespace: Option<&str>, name: &str) -> String {
    with_segment(grouped_collection(group_version, resource, namespace), name)
}

/// A collection of a named group, in one namespace or in all.
pub fn grouped_collection(group_version: &str, resource: &str, namespace: Option<&str>) -> String {
    collection(format!("/apis/{group_version}"), resource, namespace)
}

/// A field selector that matches where `field` is exactly `value`.
pub fn field_is(field: &str, value: &str) -> String {
    format!("{field}={}", value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="))
}

fn collection(mut path: String, resource: &str, namespace: Option<&str>) -> String {
    if let Some(namespace) = namespace {
        path = with_segment(path + "/namespaces", namespace);
    }
    with_segment(path, resource)
}

fn with_segment(mut path: String, segment: &str) -> String {
    path.push('/');
    path.extend(utf8_percent_encode(segment, ESCAPED));
    path
}

/// Whether no segment is empty, a dot name or holds a slash. The server would resolve those to some other object, or to a
/// whole collection.
pub(crate) fn is_plain(path_and_query: &str) -> bool {
    let path = path_and_query.split_once('?').map_or(path_and_query, |(path, _)| path);
    let plain = |segment: &str| !matches!(segment, "" | "." | "..") && !segment.contains("%2F");
    path.strip_prefix('/').is_some_and(|path| path.split('/').all(plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_within_their_segment() {
        for (path, expected, plain) in [
            (core("pods", Some("ns"), "web.1"), "/api/v1/namespaces/ns/pods/web.1", true),
            (core("nodes", None, "a?b#c"), "/api/v1/nodes/a%3Fb%23c", true),
            (grouped("g.io/v1", "leases", Some("n s"), "x"), "/apis/g.io/v1/namespaces/n%20s/leases/x", true),
            (core("pods", Some("ns"), "a/status"), "/api/v1/namespaces/ns/pods/a%2Fstatus", false),
            (core("pods", Some("ns"), ""), "/api/v1/namespaces/ns/pods/", false),
            (core("pods", Some(".."), "web"), "/api/v1/namespaces/../pods/web", false),
        ] {
            assert_eq!(path, expected);
            assert_eq!(is_plain(&path), plain, "{path}");
        }
    }

    #[test]
    fn a_selector_value_cannot_add_a_term() {
        assert_eq!(field_is("metadata.name", "a,b=c"), r"metadata.name=a\,b\=c");
    }
}
