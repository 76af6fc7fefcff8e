//! Short ways to read the API's types, where nearly every field is optional.

use std::sync::LazyLock;

use crate::{
    PodRef,
    api::{Container, Pod, PodSpec, Volume},
};

/// The annotation that says where a pod came from: `api`, `file` or `http`.
pub const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";
/// The annotation that says when the node first saw a pod.
pub const SEEN_ANNOTATION: &str = "kubernetes.io/config.seen";
/// The annotation that marks a mirror pod and holds its static pod's hash.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// Reads an absent list as an empty one.
pub trait OrEmpty<T> {
    /// The items, or none.
    fn or_empty(&self) -> &[T];
}

impl<T> OrEmpty<T> for Option<Vec<T>> {
    fn or_empty(&self) -> &[T] {
        self.as_deref().unwrap_or_default()
    }
}

/// What happens to a pod's containers when they exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RestartPolicy {
    /// They start again.
    Always,
    /// They start again unless they exited with 0.
    OnFailure,
    /// They stay ended.
    Never,
}

/// Accessors for a [`Pod`].
pub trait PodExt {
    /// The UID.
    fn uid(&self) -> &str;
    /// The name.
    fn name(&self) -> &str;
    /// The namespace.
    fn namespace(&self) -> &str;
    /// The spec.
    fn spec(&self) -> &PodSpec;
    /// One annotation.
    fn annotation(&self, key: &str) -> Option<&str>;

    /// The UID, namespace and name.
    fn to_ref(&self) -> PodRef {
        PodRef { uid: self.uid().into(), namespace: self.namespace().into(), name: self.name().into() }
    }

    /// The regular containers.
    fn containers(&self) -> &[Container] {
        &self.spec().containers
    }

    /// The init containers, sidecars among them.
    fn init_containers(&self) -> &[Container] {
        self.spec().init_containers.or_empty()
    }

    /// The init containers, then the regular ones.
    fn declared_containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.init_containers().iter().chain(self.containers())
    }

    /// The volumes, used or not.
    fn volumes(&self) -> &[Volume] {
        self.spec().volumes.or_empty()
    }

    /// The restart policy.
    fn restart_policy(&self) -> RestartPolicy {
        match self.spec().restart_policy.as_deref() {
            Some("Never") => RestartPolicy::Never,
            Some("OnFailure") => RestartPolicy::OnFailure,
            _ => RestartPolicy::Always,
        }
    }

    /// Whether the pod shares the node's network.
    fn host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    /// Whether the pod comes from a manifest file or URL instead of the API server.
    fn is_static(&self) -> bool {
        self.annotation(SOURCE_ANNOTATION).is_some_and(|source| source != "api")
    }

    /// Whether the node must keep the pod running at the cost of others.
    fn is_critical(&self) -> bool {
        self.is_static() || self.spec().priority.is_some_and(|priority| priority >= CRITICAL_PRIORITY)
    }
}

impl PodExt for Pod {
    fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    fn spec(&self) -> &PodSpec {
        static EMPTY: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
        self.spec.as_ref().unwrap_or_else(|| &EMPTY)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

/// Whether an init container keeps running beside the regular ones.
pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}
