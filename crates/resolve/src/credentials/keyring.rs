//! Which logins apply to which image (`credentialprovider.BasicDockerKeyring`).

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ferrolet_backend::RegistryCredentials;
use ferrolet_formats::ImageRef;
use serde::Deserialize;

/// Logins by the pattern of the images that they are for.
pub(super) type Logins = BTreeMap<String, Login>;

/// One entry of a Docker configuration, or of a credential provider's answer.
#[derive(Deserialize)]
pub(super) struct Login {
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Password")]
    pub password: Option<String>,
    #[serde(alias = "Auth")]
    auth: Option<String>,
}

impl Login {
    fn credentials(self) -> Option<RegistryCredentials> {
        let (username, password) = match self.auth.filter(|auth| !auth.is_empty()) {
            Some(auth) => {
                let decoded = BASE64_STANDARD_NO_PAD.decode(auth.replace(['\r', '\n', '='], "")).ok()?;
                let (username, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
                (username.to_owned(), password.to_owned())
            }
            None => (self.username.unwrap_or_default(), self.password.unwrap_or_default()),
        };
        Some(RegistryCredentials { username, password, ..RegistryCredentials::default() })
    }
}

/// The two layouts of a Docker configuration.
#[derive(Clone, Copy)]
pub(super) enum Format {
    /// `config.json`, with the logins under `auths`.
    ConfigJson,
    /// `.dockercfg`, which is nothing but the logins.
    Dockercfg,
}

/// Where JSON went wrong. The parser's own message may quote a password.
pub(super) fn json_flaw(error: &serde_json::Error) -> String {
    format!("unexpected content at line {} column {}", error.line(), error.column())
}

#[derive(Default)]
pub(super) struct Keyring(BTreeMap<String, Vec<RegistryCredentials>>);

impl Keyring {
    pub(super) fn add_file(&mut self, format: Format, bytes: &[u8]) -> Result<(), String> {
        #[derive(Deserialize)]
        struct ConfigJson {
            #[serde(alias = "Auths")]
            auths: Option<Logins>,
        }
        let logins = match format {
            Format::ConfigJson => serde_json::from_slice(bytes).map(|config: ConfigJson| config.auths),
            Format::Dockercfg => serde_json::from_slice(bytes),
        };
        self.add(logins.map_err(|error| json_flaw(&error))?.unwrap_or_default())
    }

    pub(super) fn add(&mut self, logins: Logins) -> Result<(), String> {
        for (location, login) in logins {
            let credentials =
                login.credentials().ok_or("an auth field must be formatted as base64(username:password)")?;
            self.0.entry(pattern_of(&location)).or_default().push(credentials);
        }
        Ok(())
    }

    /// The logins for an image, the most specific first.
    pub(super) fn lookup(&self, image: &ImageRef) -> Vec<RegistryCredentials> {
        let matching = self.0.iter().rev().filter(|(pattern, _)| matches(pattern, image));
        let found: Vec<_> = matching.flat_map(|(_, logins)| logins).cloned().collect();
        if found.is_empty() && image.registry() == "docker.io" {
            return self.0.get("index.docker.io").cloned().unwrap_or_default();
        }
        found
    }
}

/// Drops the scheme, and the version that the registry API puts before a repository.
fn pattern_of(location: &str) -> String {
    let location = location.strip_prefix("https://").or(location.strip_prefix("http://")).unwrap_or(location);
    let (host, path) = location.split_once('/').unwrap_or((location, ""));
    match path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path) {
        "" => host.to_owned(),
        path => format!("{host}/{path}"),
    }
}

/// Whether each label of the host matches its glob, the ports are equal, and the path is a prefix (`URLsMatch`).
pub(super) fn matches(pattern: &str, image: &ImageRef) -> bool {
    let (authority, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let (globs, wanted_port) = authority.rsplit_once(':').unwrap_or((authority, ""));
    let (host, port) = image.registry().rsplit_once(':').unwrap_or((image.registry(), ""));
    port == wanted_port
        && image.repository().starts_with(path)
        && globs.split('.').count() == host.split('.').count()
        && globs.split('.').zip(host.split('.')).all(|(glob, label)| glob_matches(glob, label))
}

fn glob_matches(glob: &str, label: &str) -> bool {
    let Some((first, glob)) = glob.split_once('*') else { return glob == label };
    let (middle, last) = glob.rsplit_once('*').unwrap_or(("", glob));
    let inner = label.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    fn users(locations: &[&str], image: &str) -> Vec<String> {
        let mut keyring = Keyring::default();
        for location in locations {
            let file = json!({"auths": {*location: {"username": location}}}).to_string();
            keyring.add_file(Format::ConfigJson, file.as_bytes()).unwrap();
        }
        keyring.lookup(&image.parse().unwrap()).into_iter().map(|login| login.username).collect()
    }

    #[test]
    fn matches_as_the_kubelet_does() {
        for (location, image, expected) in [
            ("https://reg.example/v2/", "reg.example/app:1", true),
            ("http://reg.example/v1/team", "reg.example/team/app", true),
            ("reg.example/team", "reg.example/other/app", false),
            ("reg.example", "reg.example:5000/app", false),
            ("reg.example:5000", "reg.example:5000/app", true),
            ("*.example", "reg.example/app", true),
            ("*.example", "eu.reg.example/app", false),
            ("r*g*.*", "registry.example/app", true),
            ("reg.example", "reg.example.org/app", false),
            ("https://index.docker.io/v1/", "nginx", true),
            ("docker.io/library", "nginx", true),
            ("index.docker.io", "reg.example/app", false),
        ] {
            assert_eq!(!users(&[location], image).is_empty(), expected, "{location} {image}");
        }
    }

    #[test]
    fn the_most_specific_login_comes_first() {
        let locations = ["*.example", "reg.example/team", "reg.example", "https://reg.example"];
        let expected = ["reg.example/team", "reg.example", "https://reg.example", "*.example"];
        assert_eq!(users(&locations, "reg.example/team/app"), expected);
    }

    #[test]
    fn auth_takes_the_place_of_user_and_password() {
        for auth in ["bWU6cDp3ZA==", "bWU6cDp3ZA", "bWU6\ncDp3ZA==\n"] {
            let file = json!({"reg.example": {"username": "other", "auth": auth}}).to_string();
            let mut keyring = Keyring::default();
            keyring.add_file(Format::Dockercfg, file.as_bytes()).unwrap();
            let login = &keyring.lookup(&"reg.example/app".parse().unwrap())[0];
            assert_eq!((&*login.username, &*login.password), ("me", "p:wd"));
        }
    }

    #[test]
    fn errors_never_quote_the_content() {
        for file in [r#"{"auths": {"reg": "hunter2"}}"#, r#"{"auths": {"reg": {"auth": "hunter2"}}}"#] {
            let error = Keyring::default().add_file(Format::ConfigJson, file.as_bytes()).unwrap_err();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    fn glob_by_definition(glob: &[u8], label: &[u8]) -> bool {
        match glob.split_first() {
            None => label.is_empty(),
            Some((b'*', rest)) => (0..=label.len()).any(|skipped| glob_by_definition(rest, &label[skipped..])),
            Some((first, rest)) => label.first() == Some(first) && glob_by_definition(rest, &label[1..]),
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn globs_match_by_definition(glob in "[ab*]{0,6}", label in "[ab]{0,6}") {
            prop_assert_eq!(glob_matches(&glob, &label), glob_by_definition(glob.as_bytes(), label.as_bytes()));
        }
    }
}
