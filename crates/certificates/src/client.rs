//! The certificate with which a node calls the API server.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use ferrolet_api::{Body, Client, ClientOptions, Lane, Transport, transport_for};
use ferrolet_backend::{Timestamp, error_chain};
use ferrolet_storage::blocking;
use futures_util::FutureExt;
use http::{Request, Response};
use kube::config::Kubeconfig;
use tokio::{sync::watch, time::timeout};

use crate::{
    Error, Renewal, RenewalMetrics,
    identity::{Identity, Subject},
    keeper::Keeper,
    kubeconfig::{self, Context},
    request::{Purpose, request},
    store::Store,
};

/// How long a call waits for the first certificate. Less than any call's deadline, so that it fails with the reason.
const FIRST_CERTIFICATE_WAIT: Duration = Duration::from_secs(5);

/// Where a node's credentials are, and whether it renews them.
#[derive(Clone, Debug)]
pub struct ClientSettings {
    /// The Node's name.
    pub node_name: String,
    /// The node's own kubeconfig. It is written if a bootstrap is needed.
    pub kubeconfig: PathBuf,
    /// Credentials that may ask for a certificate. The file is opened only when the node has no working one.
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// Whether a new certificate is requested as each nears its end.
    pub rotate: bool,
    /// Where certificates are kept.
    pub directory: PathBuf,
}

/// What a node would call the API server with, if it started now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential {
    /// A certificate, which may have expired.
    Certificate {
        /// The end of its life.
        expires: Timestamp,
    },
    /// A certificate that is yet to be requested.
    Requested,
    /// Whatever else the kubeconfig holds, such as a token.
    Other,
}

/// Finds what [`connect`] would use, and changes nothing. There is a client unless a certificate must be requested first.
pub async fn inspect(settings: &ClientSettings) -> Result<(Credential, Option<Client>), Error> {
    let (start, options) = (Start::read(settings).await?, ClientOptions::default());
    let credential = match &start.identity {
        Some(identity) => Credential::Certificate { expires: identity.not_after },
        None if start.is_managed(settings) => return Ok((Credential::Requested, None)),
        None => Credential::Other,
    };
    let client = if start.is_stored {
        let stored = Store::new(&settings.directory, Purpose::Client).current_path();
        Client::new(transport_of(&start.context.with_certificate(&stored)).await?, options)
    } else {
        Client::from_kubeconfig(&settings.kubeconfig, options).await?
    };
    Ok((credential, Some(client)))
}

/// Gives the node's client without waiting for the API server. Calls fail until there is a certificate, for which the
/// renewal must run.
pub async fn connect(settings: ClientSettings, options: ClientOptions) -> Result<(Client, Renewal), Error> {
    let start = Start::read(&settings).await?;
    if !start.is_managed(&settings) {
        return Ok((Client::from_kubeconfig(&settings.kubeconfig, options).await?, Renewal::none()));
    }
    let store = Store::new(&settings.directory, Purpose::Client);
    let own = start.context.with_certificate(&store.current_path());
    let (written, path, seeded) = (own.clone(), settings.kubeconfig.clone(), store.clone());
    let identity = blocking(move || {
        // kubeadm init embeds the first certificate, and then looks for it in the store.
        if let Some(identity) = start.identity.as_ref().filter(|_| !start.is_stored) {
            seeded.update(identity, Timestamp::now())?;
        }
        start.is_bootstrap.then(|| kubeconfig::write(&path, &written)).transpose()?;
        Ok::<_, Error>(start.identity)
    })
    .await?;

    let (switch, current) = watch::channel(None);
    let client = Client::new(Arc::new(Switched(current)), options.clone());
    let renewer = Renewer { settings, options, own, client: client.clone(), switch };
    let has_certificate = identity.is_some();
    if has_certificate {
        renewer.reconnect().await?;
    }
    if has_certificate && !renewer.settings.rotate {
        return Ok((client, Renewal::none()));
    }
    let metrics = RenewalMetrics::new(Purpose::Client);
    let work = renewer.run(Keeper::new(store, Arc::new(Timestamp::now), identity, metrics.clone())).boxed();
    Ok((client, Renewal { work, metrics }))
}

/// What is on disk at the start, as `LoadClientConfig` and `getCurrentCertificateOrBootstrap` choose among it.
pub(crate) struct Start {
    /// Where the cluster is.
    context: Context,
    /// The node's kubeconfig is of no use, and is to be written from the bootstrap one.
    pub is_bootstrap: bool,
    pub identity: Option<Identity>,
    pub is_stored: bool,
}

impl Start {
    async fn read(settings: &ClientSettings) -> Result<Self, Error> {
        let settings = settings.clone();
        blocking(move || Self::find(&settings, Timestamp::now())).await
    }

    pub fn find(settings: &ClientSettings, now: Timestamp) -> Result<Self, Error> {
        let is_live = |identity: &Identity| identity.not_after > now;
        let own = Context::read(&settings.kubeconfig).map(|context| (context.identity(), context));
        let works = matches!(&own, Ok((Ok(Some(identity)), _)) if is_live(identity));
        // kubeadm names a bootstrap file for good, but deletes it after the join.
        let bootstrap =
            settings.bootstrap_kubeconfig.as_deref().filter(|path| !works && (own.is_err() || path.exists()));
        let (given, context) = match (bootstrap, own) {
            (Some(path), Err(own)) if !path.exists() => return Err(own),
            (Some(path), _) => (Ok(None), Context::read(path)?),
            (None, own) => own?,
        };
        let is_bootstrap = bootstrap.is_some();
        if !is_bootstrap && !settings.rotate {
            return Ok(Self { context, is_bootstrap, identity: given?, is_stored: false });
        }
        let (identity, is_stored) = match (Store::new(&settings.directory, Purpose::Client).current()?, given) {
            (Some(stored), _) if is_live(&stored) => (Some(stored), true),
            (_, Ok(Some(given))) if is_live(&given) => (Some(given), false),
            _ if is_bootstrap => (None, false),
            // It may be this machine's clock that is wrong, so an expired certificate is still worth a try.
            (Some(stored), _) => (Some(stored), true),
            (None, given) => (given?, false),
        };
        Ok(Self { context, is_bootstrap, identity, is_stored })
    }

    fn is_managed(&self, settings: &ClientSettings) -> bool {
        self.is_bootstrap || settings.rotate
    }
}

struct Renewer {
    settings: ClientSettings,
    options: ClientOptions,
    /// A kubeconfig for whichever certificate the store holds.
    own: String,
    client: Client,
    switch: watch::Sender<Option<Arc<dyn Transport>>>,
}

impl Renewer {
    async fn run(self, mut keeper: Keeper) {
        let subject = Subject::node(&self.settings.node_name, Default::default());
        loop {
            keeper.due(&subject).await;
            match self.request(&subject).await {
                Ok(identity) => keeper.keep(identity, &subject).await,
                Err(error) => {
                    keeper.failed(&error).await;
                    continue;
                }
            }
            while let Err(error) = self.reconnect().await {
                keeper.failed(&error).await;
            }
            if !self.settings.rotate {
                return;
            }
        }
    }

    /// Asks with the node's certificate. If it has none that the server accepts, the kubeconfigs are read afresh, so
    /// that an operator's new token works without a restart.
    async fn request(&self, subject: &Subject) -> Result<Identity, Error> {
        let mut refusal = None;
        let has_certificate = self.switch.borrow().is_some();
        if has_certificate {
            match request(&self.client, Purpose::Client, subject).await {
                Err(Error::Api(error)) if error.code() == Some(401) => refusal = Some(error),
                outcome => return outcome,
            }
        }
        let bootstrap = self.settings.bootstrap_kubeconfig.as_deref().filter(|path| path.exists());
        let path: &Path = bootstrap.unwrap_or(&self.settings.kubeconfig);
        if let Some(error) = refusal {
            let (error, instead) = (error_chain(&error), path.display());
            tracing::warn!(error, %instead, "the API server does not accept the client certificate");
        }
        request(&Client::from_kubeconfig(path, self.options.clone()).await?, Purpose::Client, subject).await
    }

    /// Sends later calls over new connections. Calls and watches that are under way finish on the old ones.
    async fn reconnect(&self) -> Result<(), Error> {
        self.switch.send_replace(Some(transport_of(&self.own).await?));
        Ok(())
    }
}

async fn transport_of(kubeconfig: &str) -> Result<Arc<dyn Transport>, ferrolet_api::Error> {
    let parsed = Kubeconfig::from_yaml(kubeconfig).map_err(|error| ferrolet_api::Error::Config(error.to_string()))?;
    transport_for(parsed).await
}

/// The transport of the latest certificate.
struct Switched(watch::Receiver<Option<Arc<dyn Transport>>>);

#[async_trait]
impl Transport for Switched {
    async fn send(&self, lane: Lane, request: Request<Bytes>) -> Result<Response<Body>, ferrolet_api::Error> {
        let mut current = self.0.clone();
        let first = async { current.wait_for(Option::is_some).await.ok()?.clone() };
        match timeout(FIRST_CERTIFICATE_WAIT, first).await {
            Ok(Some(transport)) => transport.send(lane, request).await,
            _ => Err(ferrolet_api::Error::Unreachable("the node has no client certificate yet".to_owned())),
        }
    }

    fn distrust_connections(&self) {
        self.0.borrow().iter().for_each(|transport| transport.distrust_connections());
    }
}
