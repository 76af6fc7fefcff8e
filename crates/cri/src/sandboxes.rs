//! Making sandboxes, and what the node knows of a pod beyond its spec.

use std::sync::Arc;

use ferrolet_backend::{Error, OrEmpty, PodExt, Result, SandboxSpec, api::Pod};
use ferrolet_formats::go_quote;
use ferrolet_linux::{Enforcement, Host};
use ferrolet_storage::{FileError, blocking};

use crate::{
    CriRuntime,
    api::{RunPodSandboxRequest, RuntimeHandlerFeatures, StatusRequest},
    config::{Surroundings, Translator},
    log_files::LogFiles,
};

/// What a blocking thread needs to turn a pod into requests, so that each request costs one hop.
pub struct Site {
    pub host: Arc<Host>,
    pub logs: Arc<LogFiles>,
    pub enforcement: Arc<Enforcement>,
    handler: RuntimeHandlerFeatures,
}

impl Site {
    /// It blocks.
    pub fn survey(&self, pod: &Pod) -> Result<Surroundings, FileError> {
        let log_directory = self.logs.directory(&pod.to_ref())?;
        Ok(Surroundings { dns: self.host.dns(pod)?, ids: self.host.ids(pod)?, log_directory, handler: self.handler })
    }

    pub fn translator<'a>(&'a self, around: &'a Surroundings) -> Translator<'a> {
        Translator { host: &self.host, enforcement: &self.enforcement, around }
    }
}

impl CriRuntime {
    pub(crate) async fn site(&self, spec: &SandboxSpec) -> Result<Site> {
        let (enforcement, handler) = (self.enforcement().await?, self.handler_features(spec).await?);
        Ok(Site { host: self.host.clone(), logs: self.logs.clone(), enforcement, handler })
    }

    pub(crate) async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<()> {
        let (site, sandbox) = (self.site(spec).await?, spec.clone());
        let (config, warnings) = blocking(move || -> Result<_> {
            let around = site.survey(&sandbox.pod)?;
            let config = site.translator(&around).sandbox(&sandbox).map_err(Error::failed)?;
            site.logs.make_directory(&sandbox.pod.to_ref(), None)?;
            Ok((config, around.dns.warnings))
        })
        .await?;
        if let Some(notifier) = self.observer.notifier.get() {
            warnings.into_iter().for_each(|(reason, message)| notifier.warn(spec.pod.uid(), reason, message));
        }
        let request = RunPodSandboxRequest { config: Some(config), runtime_handler: spec.runtime_handler.clone() };
        let made = self.client.call_within(request, self.client.timeout.saturating_mul(2)).await;
        made.map(drop).map_err(|error| error.in_making(None))
    }

    /// The runtime is only asked for a pod that uses one of the features.
    async fn handler_features(&self, spec: &SandboxSpec) -> Result<RuntimeHandlerFeatures> {
        let own_users = spec.pod.spec().host_users == Some(false);
        if !own_users && !mentions_recursive_read_only(&spec.pod) {
            return Ok(RuntimeHandlerFeatures::default());
        }
        let handlers = self.client.call(StatusRequest {}).await?.runtime_handlers;
        let handler = handlers.into_iter().find(|handler| handler.name == spec.runtime_handler);
        let features = handler.and_then(|handler| handler.features).unwrap_or_default();
        // An older runtime would ignore the request, and run the pod as the node's own users.
        if own_users && !features.user_namespaces {
            let handler = go_quote(&spec.runtime_handler);
            return Err(Error::failed(format!("RuntimeClass handler {handler} does not support user namespaces")));
        }
        Ok(features)
    }
}

fn mentions_recursive_read_only(pod: &Pod) -> bool {
    let ephemeral = pod.spec().ephemeral_containers.or_empty().iter().map(|container| &container.volume_mounts);
    let mounts = pod.declared_containers().map(|container| &container.volume_mounts).chain(ephemeral);
    mounts.flatten().flatten().any(|mount| mount.recursive_read_only.is_some())
}
