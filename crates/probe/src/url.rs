//! The URL of an HTTP probe, and where a redirect leads from it.

use std::fmt;

use http::uri::Authority;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::socket::Endpoint;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Url {
    pub secure: bool,
    pub endpoint: Endpoint,
    /// The path and query, escaped.
    pub target: String,
}

impl Url {
    pub(crate) fn new(secure: bool, endpoint: Endpoint, path: &str) -> Self {
        let path = path.split_once('#').map_or(path, |(path, _fragment)| path);
        let slash = if path.starts_with('/') { "" } else { "/" };
        Self { secure, endpoint, target: format!("{slash}{}", utf8_percent_encode(path, ESCAPED)) }
    }

    /// Resolves a `Location` header. Nothing if it does not lead to an HTTP server.
    pub(crate) fn join(&self, location: &str) -> Option<Self> {
        let (scheme, rest) = match location.split_once(':') {
            Some((scheme, rest)) if !scheme.contains(['/', '?', '#']) => (Some(scheme.to_ascii_lowercase()), rest),
            _ => (None, location),
        };
        let secure = match scheme.as_deref() {
            None => self.secure,
            Some(known @ ("http" | "https")) => known == "https",
            Some(_) => return None,
        };
        let Some(rest) = rest.strip_prefix("//") else {
            return Some(Self::new(secure, self.endpoint.clone(), &self.resolve(rest)));
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let authority: Authority = authority.parse().ok()?;
        let port = authority.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Some(Self::new(secure, Endpoint { host: authority.host().trim_matches(['[', ']']).to_owned(), port }, path))
    }

    fn resolve(&self, reference: &str) -> String {
        let (path, query) = reference.split_at(reference.find(['?', '#']).unwrap_or(reference.len()));
        let base = self.target.split_once('?').map_or(&*self.target, |(path, _)| path);
        let merged = match path.chars().next() {
            None => base.to_owned(),
            Some('/') => path.to_owned(),
            Some(_) => format!("{}/{path}", base.rsplit_once('/').map_or("", |(directory, _)| directory)),
        };
        let mut segments = Vec::new();
        for segment in merged.split('/').skip(1) {
            match segment {
                "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        if merged.ends_with("/.") || merged.ends_with("/..") {
            segments.push("");
        }
        format!("/{}{query}", segments.join("/"))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://{}{}", if self.secure { "https" } else { "http" }, self.endpoint, self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(path: &str) -> Url {
        Url::new(false, Endpoint { host: "fd00::2".into(), port: 81 }, path)
    }

    #[test]
    fn a_path_stays_within_the_request_line() {
        for (path, target) in
            [("", "/"), ("up?a=b#c", "/up?a=b"), ("/a b\r\né", "/a%20b%0D%0A%C3%A9"), ("/%2F", "/%2F")]
        {
            assert_eq!(url(path).target, target);
        }
    }

    #[test]
    fn resolves_locations() {
        for (location, expected) in [
            ("/x?next=http://y", Some("http://[fd00::2]:81/x?next=http://y")),
            ("x", Some("http://[fd00::2]:81/a/b/x")),
            ("./x/", Some("http://[fd00::2]:81/a/b/x/")),
            ("..", Some("http://[fd00::2]:81/a/")),
            ("../../../x", Some("http://[fd00::2]:81/x")),
            ("?r", Some("http://[fd00::2]:81/a/b/c?r")),
            ("//other/x", Some("http://other:80/x")),
            ("HTTPS://[fd00::2]?x", Some("https://[fd00::2]:443/?x")),
            ("mailto:someone", None),
            ("http://", None),
        ] {
            assert_eq!(url("/a/b/c?q").join(location).map(|url| url.to_string()).as_deref(), expected, "{location}");
        }
    }
}
