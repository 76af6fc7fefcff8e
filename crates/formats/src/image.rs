//! Container image references, in the grammar of the OCI distribution project.

use std::fmt;
use std::str::FromStr;

use crate::go_quote;

const DOCKER_HUB: &str = "docker.io";
const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

/// An image name, normalised as Docker does: `nginx` is `docker.io/library/nginx`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageRef {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<String>,
}

/// A bad image name, worded as the kubelet shows it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("couldn't parse image name {}: {flaw}", go_quote(.image))]
pub struct ImageRefError {
    image: String,
    flaw: Flaw,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Flaw {
    #[error("invalid reference format")]
    Format,
    #[error("invalid reference format: repository name ({0}) must be lowercase")]
    Uppercase(String),
    #[error("invalid repository name ({0}), cannot specify 64-byte hexadecimal strings")]
    ImageId(String),
    #[error("repository name must not be more than {MAX_REPOSITORY} characters")]
    TooLong,
    #[error("unsupported digest algorithm")]
    DigestAlgorithm,
    #[error("invalid checksum digest length")]
    DigestLength,
    #[error("invalid checksum digest format")]
    DigestFormat,
}

impl ImageRef {
    /// Reads `[registry/]repository[:tag][@digest]`.
    pub fn parse(image: &str) -> Result<Self, ImageRefError> {
        parse(image).map_err(|flaw| ImageRefError { image: image.to_owned(), flaw })
    }

    /// The name unchanged, plus `:latest` when it has neither a tag nor a digest.
    pub fn with_default_tag(image: &str) -> Result<String, ImageRefError> {
        let parsed = Self::parse(image)?;
        Ok(if parsed.tag.is_none() && parsed.digest.is_none() { format!("{image}:latest") } else { image.to_owned() })
    }

    /// The registry's host and optional port; `docker.io` when the name has none.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path within the registry, such as `library/nginx`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The tag, if one was written.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    /// The digest with its algorithm, if one was written.
    pub fn digest(&self) -> Option<&str> {
        self.digest.as_deref()
    }
}

impl FromStr for ImageRef {
    type Err = ImageRefError;

    fn from_str(image: &str) -> Result<Self, Self::Err> {
        Self::parse(image)
    }
}

/// The normalised name in full.
impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

/// Checks in the order of `ParseNormalizedNamed`, so that a name with two flaws gets the same message.
fn parse(image: &str) -> Result<ImageRef, Flaw> {
    if image.len() == 64 && is_lower_hex(image) {
        return Err(Flaw::ImageId(image.to_owned()));
    }
    let (registry, rest) = match image.split_once('/') {
        Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
        Some((host, rest)) if host == "localhost" || host.contains(['.', ':']) || has_uppercase(host) => (host, rest),
        _ => (DOCKER_HUB, image),
    };
    let rest = if registry == DOCKER_HUB && !rest.contains('/') { format!("library/{rest}") } else { rest.to_owned() };
    let (before_colon, _) = split_optional(&rest, ':');
    if has_uppercase(before_colon) {
        return Err(Flaw::Uppercase(before_colon.to_owned()));
    }

    let (name, digest) = split_optional(&rest, '@');
    let (repository, tag) = split_optional(name, ':');
    let well_formed = (is_registry(registry) || is_path_component(registry))
        && repository.split('/').all(is_path_component)
        && tag.is_none_or(is_tag);
    if !well_formed {
        return Err(Flaw::Format);
    }
    digest.map(check_digest).transpose()?;
    if repository.len() > MAX_REPOSITORY {
        return Err(Flaw::TooLong);
    }
    Ok(ImageRef {
        registry: registry.to_owned(),
        repository: repository.to_owned(),
        tag: tag.map(str::to_owned),
        digest: digest.map(str::to_owned),
    })
}

fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn has_uppercase(text: &str) -> bool {
    text.chars().any(char::is_uppercase)
}

fn is_lower_hex(text: &str) -> bool {
    text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_registry(registry: &str) -> bool {
    let host = match registry.rsplit_once(':') {
        Some((host, port)) if !port.is_empty() && port.bytes().all(|b| b.is_ascii_digit()) => host,
        _ => registry,
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(ipv6) => !ipv6.is_empty() && ipv6.bytes().all(|b| b == b':' || b.is_ascii_hexdigit()),
        None => host.split('.').all(|label| crate::names::is_word(label, u8::is_ascii_alphanumeric, b"-")),
    }
}

/// Runs of lower-case letters and digits, joined by `.`, `_`, `__` or any number of dashes.
fn is_path_component(component: &str) -> bool {
    crate::names::is_word(component, crate::names::is_lower_alphanumeric, b"._-")
        && component
            .split(|c: char| c.is_ascii_alphanumeric())
            .all(|separator| matches!(separator, "." | "_" | "__") || separator.bytes().all(|b| b == b'-'))
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
}

fn check_digest(digest: &str) -> Result<(), Flaw> {
    let (algorithm, hex) = digest.split_once(':').ok_or(Flaw::Format)?;
    let is_algorithm_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphabetic()) && part.bytes().all(|b| b.is_ascii_alphanumeric())
    };
    if !algorithm.split(['-', '_', '+', '.']).all(is_algorithm_part)
        || hex.len() < 32
        || !hex.bytes().all(|b| b.is_ascii_hexdigit())
    {
        return Err(Flaw::Format);
    }
    match (algorithm, hex.len()) {
        ("sha256", 64) | ("sha384", 96) | ("sha512", 128) => is_lower_hex(hex).then_some(()).ok_or(Flaw::DigestFormat),
        ("sha256" | "sha384" | "sha512", _) => Err(Flaw::DigestLength),
        _ => Err(Flaw::DigestAlgorithm),
    }
}
