//! The life of one registration socket.

use std::{sync::Arc, time::Duration};

use ferrolet_api::Backoff;
use ferrolet_backend::{Error, Result};
use ferrolet_grpc::Socket;
use tokio::{sync::oneshot, time::timeout};

use crate::{
    Handler, Plugin, Registry,
    api::{InfoRequest, RegistrationStatus},
};

const CALL_LIMIT: Duration = Duration::from_secs(10);
/// A socket appears just before it listens, so the first retries are quick and not worth a warning.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(120));
const QUIET_RETRIES: Duration = Duration::from_millis(500);

/// Registers the plugin behind `socket`, and deregisters it when `gone` ends.
pub(crate) async fn attend(registry: &Registry, socket: Socket, mut gone: oneshot::Receiver<()>) {
    let (mut retries, mut reported) = (RETRIES, None);
    loop {
        let error = match register(registry, &socket).await {
            Ok((handler, plugin)) => {
                tracing::info!(plugin = plugin.name, %socket, "registered a plugin");
                gone.await.ok();
                handler.deregister(&plugin).await;
                return tracing::info!(plugin = plugin.name, %socket, "a plugin has left");
            }
            Err(error) => error,
        };
        let wait = retries.wait();
        if wait > QUIET_RETRIES && reported.as_ref() != Some(&error) {
            tracing::warn!(%socket, error = error.to_string(), "cannot register a plugin");
            reported = Some(error);
        }
        if timeout(wait, &mut gone).await.is_ok() {
            return;
        }
    }
}

async fn register<'a>(registry: &'a Registry, socket: &Socket) -> Result<(&'a dyn Handler, Arc<Plugin>)> {
    let info = socket.call(InfoRequest {}, CALL_LIMIT).await?;
    let endpoint = if info.endpoint.is_empty() { socket.clone() } else { Socket::new(&info.endpoint) };
    let plugin = Arc::new(Plugin { name: info.name, endpoint, versions: info.supported_versions });
    let outcome = match registry.handlers.iter().find(|(kind, _)| *kind == info.r#type) {
        Some((_, handler)) => handler.register(&plugin).await.map(|()| &**handler),
        None => Err(Error::failed(format!("this node takes no plugins of type {:?}", info.r#type))),
    };
    let error = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
    // A registrar exits on bad news, without an answer.
    let told = socket.call(RegistrationStatus { plugin_registered: outcome.is_ok(), error }, CALL_LIMIT).await;
    let handler = outcome?;
    if let Err(error) = told {
        tracing::warn!(plugin = plugin.name, error = error.to_string(), "cannot tell a plugin that it is registered");
    }
    Ok((handler, plugin))
}
