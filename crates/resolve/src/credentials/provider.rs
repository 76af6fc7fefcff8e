//! Exec credential providers: programs that trade an image's name for logins.

use std::{
    collections::BTreeMap,
    fmt, io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Weak},
    time::Duration,
};

use ferrolet_api::{Client, Token, path};
use ferrolet_backend::{OrEmpty, PodExt, api::Pod};
use ferrolet_formats::{GoDuration, ImageRef};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    sync::OnceCell,
    time::{Instant, timeout},
};

use super::{
    config::{self, CacheType, ProviderConfig, ProviderConfigError, TokenAttributes},
    keyring::{self, Keyring, Logins, json_flaw},
    read_bounded,
};
use crate::{NO_API_SERVER, token::life_of};

const TIME_LIMIT: Duration = Duration::from_secs(60);
const QUOTED_BYTES: usize = 512;

/// The node's credential providers and their cached answers. The default has none.
#[derive(Clone, Default)]
pub struct CredentialProviders(Arc<[Provider]>);

impl CredentialProviders {
    /// Reads and checks a `CredentialProviderConfig` file, or a directory of them, blocking.
    pub fn load(config: &Path, bin_dir: &Path) -> Result<Self, ProviderConfigError> {
        let provider = |config: ProviderConfig| Provider {
            program: bin_dir.join(&config.name),
            config,
            cache: Mutex::default(),
            running: Mutex::default(),
        };
        Ok(Self(config::load(config, bin_dir)?.into_iter().map(provider).collect()))
    }

    pub(super) fn matching(&self, image: &ImageRef) -> Vec<&Provider> {
        let serves =
            |provider: &&Provider| provider.config.match_images.iter().any(|pattern| keyring::matches(pattern, image));
        self.0.iter().filter(serves).collect()
    }
}

impl fmt::Debug for CredentialProviders {
    /// Their arguments and environment may hold secrets.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(Provider::name)).finish()
    }
}

type Answer = Result<Arc<Keyring>, String>;
/// Who may use an answer, and for which images.
type Key = (Option<Identity>, String);

pub(super) struct Provider {
    config: ProviderConfig,
    program: PathBuf,
    cache: Mutex<BTreeMap<Key, (Instant, Arc<Keyring>)>>,
    /// Pulls that would ask the same thing share one run.
    running: Mutex<BTreeMap<Key, Weak<OnceCell<Answer>>>>,
}

/// On whose behalf a provider is asked.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    /// The UID of the service account, or of the pod where each token has its own answer.
    uid: String,
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    api_version: String,
    cache_key_type: Reach,
    cache_duration: Option<GoDuration>,
    auth: Option<Logins>,
}

/// Which images an answer is good for.
#[derive(Deserialize, Clone, Copy)]
enum Reach {
    Image,
    Registry,
    Global,
}

impl Reach {
    fn key(self, image: &ImageRef) -> String {
        match self {
            Self::Image => format!("{}/{}", image.registry(), image.repository()),
            Self::Registry => image.registry().to_owned(),
            Self::Global => String::new(),
        }
    }
}

impl Provider {
    pub(super) fn name(&self) -> &str {
        &self.config.name
    }

    pub(super) async fn logins(&self, client: Option<&Client>, pod: &Pod, image: &ImageRef) -> Answer {
        let account = pod.spec().service_account_name.as_deref().filter(|name| !name.is_empty());
        let (identity, issuer) = match (&self.config.token_attributes, account) {
            (Some(attributes), Some(account)) => {
                let client = client.ok_or(NO_API_SERVER)?;
                (Some(identify(client, pod, account, attributes).await?), Some((client, attributes)))
            }
            (Some(attributes), None) if attributes.require_service_account => return Ok(Arc::default()),
            _ => (None, None),
        };
        if let Some(keyring) = self.cached(&identity, image) {
            return Ok(keyring);
        }
        let run = self.join_run((identity.clone(), Reach::Image.key(image)));
        let ask = async || {
            let mut token = None;
            if let Some((client, attributes)) = issuer {
                let request = client.request_token(pod, Some(&attributes.service_account_token_audience), None);
                token = Some(request.await.map_err(|error| format!("failed to fetch token: {error}"))?);
            }
            self.ask(identity, token, image).await
        };
        run.get_or_init(ask).await.clone()
    }

    fn cached(&self, identity: &Option<Identity>, image: &ImageRef) -> Option<Arc<Keyring>> {
        let (mut cache, now) = (self.cache.lock(), Instant::now());
        cache.retain(|_, (until, _)| *until > now);
        let lookup = |reach: Reach| Some(cache.get(&(identity.clone(), reach.key(image)))?.1.clone());
        [Reach::Image, Reach::Registry, Reach::Global].into_iter().find_map(lookup)
    }

    fn join_run(&self, key: Key) -> Arc<OnceCell<Answer>> {
        let mut running = self.running.lock();
        running.retain(|_, run| run.strong_count() > 0);
        let entry = running.entry(key).or_default();
        let run = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&run);
        run
    }

    async fn ask(&self, identity: Option<Identity>, token: Option<Token>, image: &ImageRef) -> Answer {
        let version = &self.config.api_version;
        let mut request =
            json!({"kind": "CredentialProviderRequest", "apiVersion": version, "image": Reach::Image.key(image)});
        if let (Some(identity), Some(token)) = (&identity, &token) {
            request["serviceAccountToken"] = json!(token.value);
            request["serviceAccountAnnotations"] = json!(identity.annotations);
        }
        let output = timeout(TIME_LIMIT, self.run(&format!("{request}\n"))).await;
        let output =
            output.map_err(|_| format!("no answer within {TIME_LIMIT:?}"))?.map_err(|error| error.to_string())?;
        let response: Response =
            serde_json::from_slice(&output).map_err(|error| format!("its answer has {}", json_flaw(&error)))?;
        if response.api_version != *version {
            return Err(format!("its answer's apiVersion is not {version}"));
        }

        let logins = response.auth.unwrap_or_default();
        let mut keep = response.cache_duration.unwrap_or(self.config.default_cache_duration).0;
        if let (Some(token), Some(attributes)) = (&token, &self.config.token_attributes) {
            if attributes.cache_type == CacheType::Token {
                keep = keep.min(life_of(token) / 5 * 4);
            } else if logins.values().any(|login| login.password.as_ref() == Some(&token.value)) {
                return Err("it gave one pod's token as the password, which needs cacheType Token".into());
            }
        }
        let mut keyring = Keyring::default();
        keyring.add(logins)?;
        let keyring = Arc::new(keyring);
        self.cache
            .lock()
            .insert((identity, response.cache_key_type.key(image)), (Instant::now() + keep, keyring.clone()));
        Ok(keyring)
    }

    async fn run(&self, request: &str) -> io::Result<Vec<u8>> {
        let mut child = Command::new(&self.program)
            .args(self.config.args.or_empty())
            .envs(self.config.env.or_empty().iter().map(|variable| (&variable.name, &variable.value)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        let send = async move {
            // A provider need not read its input.
            let _ = stdin.write_all(request.as_bytes()).await;
            Ok(())
        };
        let ((), output, mut errors, status) =
            tokio::try_join!(send, read_bounded(&mut stdout), read_bounded(&mut stderr), child.wait())?;
        if status.success() {
            return Ok(output);
        }
        errors.truncate(QUOTED_BYTES);
        Err(io::Error::other(format!("{status}: {:?}", String::from_utf8_lossy(&errors).trim())))
    }
}

async fn identify(client: &Client, pod: &Pod, account: &str, attributes: &TokenAttributes) -> Result<Identity, String> {
    #[derive(Deserialize)]
    struct ServiceAccount {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        uid: String,
        #[serde(default)]
        annotations: BTreeMap<String, String>,
    }
    let path = path::core("serviceaccounts", Some(pod.namespace()), account);
    let ServiceAccount { metadata: Metadata { uid, mut annotations } } =
        client.get(&path).await.map_err(|error| format!("cannot read service account {account}: {error}"))?;
    let required = attributes.required_service_account_annotation_keys.or_empty();
    if let Some(key) = required.iter().find(|key| !annotations.contains_key(*key)) {
        return Err(format!("service account {account} lacks the annotation {key}"));
    }
    let optional = attributes.optional_service_account_annotation_keys.or_empty();
    annotations.retain(|key, _| required.contains(key) || optional.contains(key));
    let uid = if attributes.cache_type == CacheType::Token { pod.uid().to_owned() } else { uid };
    Ok(Identity { uid, annotations })
}
