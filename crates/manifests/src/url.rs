//! Static pods from a URL that serves a Pod or a PodList.

use std::sync::Arc;
use std::time::Duration;

use ferrolet_formats::document::Document;
use ferrolet_storage::blocking;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use crate::catalog::{Catalog, Outcome, Reading};
use crate::fetch::{Fetcher, Page};
use crate::manifest::{self, Contents};
use crate::{Host, Source, StaticPods};

/// A manifest URL that can never be fetched.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    /// It is not an http or https URL.
    #[error("the manifest URL must be a valid http or https URL")]
    Url,
    /// The header of this name cannot be sent.
    #[error("the manifest URL's header {0:?} has a character that HTTP does not allow")]
    Header(String),
}

/// A URL that serves manifests, and the headers to send to it.
pub struct ManifestUrl {
    fetcher: Fetcher,
    /// The URL without its query, which may hold a credential and so stays out of logs and the store.
    origin: Arc<str>,
}

impl ManifestUrl {
    /// Checks that a request can be made of them. Nothing is fetched yet.
    pub fn new(url: &str, headers: &[(String, String)]) -> Result<Self, UrlError> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let header = |(name, value): &(String, String)| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            header.ok_or_else(|| UrlError::Header(name.clone()))
        };
        let fetcher =
            Fetcher::new(uri.ok_or(UrlError::Url)?, headers.iter().map(header).collect::<Result<HeaderMap, _>>()?);
        Ok(Self { fetcher, origin: url.split('?').next().unwrap_or(url).into() })
    }
}

/// The pods that a URL serves, fetched every `period`.
///
/// While it cannot be fetched, or serves something bad, its last good pods stay. If it has never had any, the stream
/// stays silent.
pub fn watch_url(ManifestUrl { fetcher, origin }: ManifestUrl, period: Duration, host: Host) -> StaticPods {
    let start = async move {
        let catalog = blocking(|| Catalog::open(Source::Http, host)).await;
        stream::unfold((fetcher, catalog, Duration::ZERO), move |(mut fetcher, mut catalog, pause)| {
            let origin = origin.clone();
            async move {
                tokio::time::sleep(pause).await;
                let page = fetcher.fetch().await;
                let (pods, catalog) = blocking(move || {
                    let readings = page.and_then(|page| read(&page, &origin, catalog.node_name()));
                    (catalog.update(readings.map_err(|cause| format!("{origin}: {cause}"))), catalog)
                })
                .await;
                Some((stream::iter(pods), (fetcher, catalog, period)))
            }
        })
    };
    stream::once(start).flatten().flatten().boxed()
}

fn read(page: &Page, origin: &str, node_name: &str) -> Result<Vec<Reading>, String> {
    // As under the kubelet, an empty answer means no pods.
    let contents = if page.body.is_empty() {
        Contents::default()
    } else {
        manifest::read(Document::parse(&page.body).map_err(|error| error.to_string())?, Source::Http, node_name)?
    };
    Ok(vec![Reading { origin: origin.to_owned(), changed: page.last_modified, outcome: Outcome::Good(contents) }])
}
