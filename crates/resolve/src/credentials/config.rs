//! The `CredentialProviderConfig` file.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ferrolet_backend::error_chain;
use ferrolet_formats::{
    GoDuration,
    document::{self, Document},
};
use serde::Deserialize;

const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];

/// A credential provider configuration that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("credential provider configuration {}: {cause}", path.display())]
pub struct ProviderConfigError {
    path: PathBuf,
    cause: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    api_version: String,
    kind: String,
    providers: Vec<ProviderConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ProviderConfig {
    pub name: String,
    pub match_images: Vec<String>,
    pub default_cache_duration: GoDuration,
    pub api_version: String,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<Variable>>,
    pub token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
pub(super) struct Variable {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TokenAttributes {
    pub service_account_token_audience: String,
    pub cache_type: CacheType,
    pub require_service_account: bool,
    pub required_service_account_annotation_keys: Option<Vec<String>>,
    pub optional_service_account_annotation_keys: Option<Vec<String>>,
}

/// Who may share an answer that was bought with a token.
#[derive(Deserialize, Clone, Copy, PartialEq, Eq)]
pub(super) enum CacheType {
    Token,
    ServiceAccount,
}

/// Reads one file, or the JSON and YAML files of a directory in the order of their names.
pub(super) fn load(path: &Path, bin_dir: &Path) -> Result<Vec<ProviderConfig>, ProviderConfigError> {
    let at = |path: &Path, cause| ProviderConfigError { path: path.to_owned(), cause };
    let mut providers = Vec::new();
    let mut names = BTreeSet::new();
    for file in files(path).map_err(|error| at(path, error.to_string()))? {
        for provider in read(&file).map_err(|cause| at(&file, cause))? {
            let flaw = if names.insert(provider.name.clone()) {
                provider.flaw(bin_dir)
            } else {
                Some("it is named twice".into())
            };
            if let Some(flaw) = flaw {
                return Err(at(&file, format!("provider {:?}: {flaw}", provider.name)));
            }
            providers.push(provider);
        }
    }
    if providers.is_empty() { Err(at(path, "at least one provider is required".into())) } else { Ok(providers) }
}

fn files(path: &Path) -> std::io::Result<BTreeSet<PathBuf>> {
    if !path.is_dir() {
        return Ok([path.to_owned()].into());
    }
    let mut files: BTreeSet<_> = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|end| end == "json" || end == "yaml" || end == "yml"));
    Ok(files)
}

fn read(path: &Path) -> Result<Vec<ProviderConfig>, String> {
    let document = Document::read(path).map_err(|error| error_chain(&error))?;
    let decoded = document::decode::<File>(&document.value).map_err(|error| error.to_string())?;
    if let Some(field) = decoded.unknown_fields.first() {
        return Err(format!("unknown field {field}"));
    }
    let file = decoded.value;
    if file.kind != "CredentialProviderConfig" || !is_version_of("kubelet.config.k8s.io/", &file.api_version) {
        return Err("expected kind CredentialProviderConfig and apiVersion kubelet.config.k8s.io/v1".into());
    }
    Ok(file.providers)
}

fn is_version_of(group: &str, api_version: &str) -> bool {
    api_version.strip_prefix(group).is_some_and(|version| VERSIONS.contains(&version))
}

impl ProviderConfig {
    fn flaw(&self, bin_dir: &Path) -> Option<String> {
        let program = bin_dir.join(&self.name);
        let tokens = self.token_attributes.as_ref();
        Some(if self.name.contains(['/', ' ']) {
            "name must be a plain file name".into()
        } else if !is_version_of("credentialprovider.kubelet.k8s.io/", &self.api_version) {
            "apiVersion must be credentialprovider.kubelet.k8s.io/v1".into()
        } else if self.match_images.is_empty() {
            "matchImages must have at least one item".into()
        } else if tokens.is_some() && !self.api_version.ends_with("/v1") {
            "tokenAttributes needs apiVersion credentialprovider.kubelet.k8s.io/v1".into()
        } else if tokens.is_some_and(|tokens| tokens.service_account_token_audience.is_empty()) {
            "serviceAccountTokenAudience must not be empty".into()
        } else if !program.is_file() {
            format!("{} does not exist", program.display())
        } else {
            return None;
        })
    }
}
