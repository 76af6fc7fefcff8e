//! The node's pods: what their sources want, set against what the runtime runs.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use ferrolet_api::{Change, WatchedPod, path};
use ferrolet_backend::{
    PodExt, PodRef, ResourceList, SOURCE_ANNOTATION,
    api::{Node, Pod},
};
use ferrolet_config::Settings;
use ferrolet_cri::{FEATURES, Survey};
use ferrolet_linux::HostAdmission;
use ferrolet_node::{Backend, Client, Recorder};
use ferrolet_resolve::Resolver;
use ferrolet_rules::{
    admission::{Host, check_placement, check_support},
    roster::{container_hash, roster},
    status::is_terminal,
};
use futures_util::StreamExt;
use tokio::{sync::watch, time::timeout};

use super::report::Report;
use crate::kubelet::{runtime, static_pods};

const MOVE_IT: &str = "Move the pod to another node.";
const LIST_PATIENCE: Duration = Duration::from_secs(60);

pub async fn examine(
    settings: &Settings,
    node_name: &str,
    client: Option<Client>,
    admission: Option<HostAdmission>,
    report: &mut Report,
) {
    report.require(runtime::refuse_undrained_change(settings), "Do that first; ferrolet would not start.");
    let survey = runtime::survey(settings).await.context("cannot ask the runtime");
    let Some(survey) = report.require(survey, "Start the runtime, or correct containerRuntimeEndpoint.") else {
        return;
    };
    report.fact(format_args!("Runtime:     {}", survey.version));
    if let Some(problem) = &survey.network_problem {
        report.caution(problem, "The node is NotReady under either agent until its pod network works.");
    }

    let (mut pods, mut swap_back) = from_files(settings, node_name, &survey, report);
    if let Some(client) = &client {
        let listed = from_api(client, node_name).await.context("cannot read the node's pods");
        let Some((node, listed)) = report.require(listed, "Run this again when the API server answers.") else {
            return;
        };
        for WatchedPod { pod, unknown_fields, .. } in listed {
            if !unknown_fields.is_empty() {
                let finding = format!("{}: {} would be ignored", named(&pod.to_ref()), unknown_fields.join(", "));
                report.caution(finding, "Make sure that the node can do without it.");
            }
            swap_back.extend(readmission(&pod, &node, &survey));
            pods.push(pod.into());
        }
    }
    report.fact(format_args!("Pods:        {}", pods.len()));

    let resolver = Resolver::new(client.clone(), Recorder::disabled(), Default::default());
    for pod in &pods {
        examine_pod(pod, &survey, &resolver, admission.as_ref(), report).await;
    }
    let api_is_known = client.is_some() || settings.api.kubeconfig.is_none();
    examine_unwanted(&pods, &survey, api_is_known, report);
    report.swap_back(swap_back);
}

/// The pods that run, and that no source wants as they are.
fn examine_unwanted(pods: &[Arc<Pod>], survey: &Survey, api_is_known: bool, report: &mut Report) {
    for held in survey.pods.iter().filter(|held| held.running && !pods.iter().any(|pod| *pod.uid() == *held.pod.uid)) {
        let is_replaced = pods.iter().any(|pod| (pod.namespace(), pod.name()) == (&held.pod.namespace, &held.pod.name));
        match held.annotations.get(SOURCE_ANNOTATION).map(String::as_str) {
            Some("http") => report.caution(
                format_args!("{} comes from a URL, and may be restarted once", named(&held.pod)),
                "Choose a time when that does no harm.",
            ),
            Some(_) if is_replaced => report.caution(
                format_args!(
                    "{} would be restarted: its manifest changed, or has a rival, since it started",
                    named(&held.pod)
                ),
                "Choose a time when that does no harm.",
            ),
            None if !api_is_known => {}
            _ => report.caution(
                format_args!(
                    "{} would be stopped: no manifest and no running pod in the API accounts for it",
                    named(&held.pod)
                ),
                "If it is not just being deleted, check the flags and the manifests.",
            ),
        }
    }
}

/// The static pods as ferrolet would run them, and what a swap back would do to them.
fn from_files(settings: &Settings, node: &str, survey: &Survey, report: &mut Report) -> (Vec<Arc<Pod>>, Vec<String>) {
    let Some(path) = &settings.static_pods.path else { return Default::default() };
    let preview = ferrolet_manifests::preview_path(path, static_pods::host(node, &settings.root_dir, &survey.pods));
    preview.problems.iter().for_each(|problem| report.caution(problem, "Correct or remove the file."));
    let effect =
        |pod: &Arc<Pod>| format!("{} restarts once: it is a static pod with a UID of ferrolet's", named(&pod.to_ref()));
    (preview.pods, preview.with_own_uid.iter().map(effect).collect())
}

/// The Node, and its pods that have not ended, without the mirrors of static pods.
async fn from_api(client: &Client, node_name: &str) -> Result<(Node, Vec<WatchedPod>)> {
    // Asked first, because a watch keeps its failures to itself.
    let node = match client.get(&path::core("nodes", None, node_name)).await {
        Err(error) if error.is_not_found() => Node::default(),
        node => node?,
    };
    let mut pods = match timeout(LIST_PATIENCE, client.watch_pods(node_name).next()).await? {
        Some(Change::Listed(pods)) => pods,
        _ => bail!("some of them cannot be decoded"),
    };
    pods.retain(|listed| !listed.pod.is_static() && !listed.pod.status.as_ref().is_some_and(is_terminal));
    Ok((node, pods))
}

/// The stock kubelet admits every pod again when it starts, which ferrolet does not.
fn readmission(pod: &Pod, node: &Node, survey: &Survey) -> Option<String> {
    let host = Host {
        name: node.metadata.name.as_deref()?,
        labels: node.metadata.labels.as_ref()?,
        taints: node.spec.as_ref()?.taints.as_deref().unwrap_or_default(),
        supplemental_groups_policy: survey.supplemental_groups_policy,
    };
    check_placement(pod, host).err().map(|rejection| format!("{} fails: {}", named(&pod.to_ref()), rejection.message))
}

async fn examine_pod(
    pod: &Arc<Pod>,
    survey: &Survey,
    resolver: &Resolver,
    admission: Option<&HostAdmission>,
    report: &mut Report,
) {
    let id = named(&pod.to_ref());
    if let Err(rejection) = check_support(pod, &[FEATURES, &Backend::CORE_FEATURES].concat()) {
        report.danger(format_args!("{id}: {}", rejection.message), MOVE_IT);
    }
    if let Some(Err(error)) = admission.map(|admission| admission.admit(pod)) {
        report.caution(format_args!("{id}: {error}"), "It goes on running, but a new pod like it would be refused.");
    }
    let claims = pod.volumes().iter().filter(|v| v.persistent_volume_claim.is_some() || v.ephemeral.is_some());
    for volume in claims {
        let (_pod, updates) = watch::channel(pod.clone());
        if let Err(error) = resolver.volume(updates, &volume.name, &ResourceList::new()).current().await {
            report.danger(format_args!("{id}: volume {}: {error}", volume.name), MOVE_IT);
        }
    }
    for (_, container) in roster(pod) {
        let started_with = survey.hashes.get(&(pod.uid().into(), container.name.clone()));
        if started_with.is_some_and(|hash| *hash != container_hash(&container)) {
            report.caution(
                format_args!("{id}: container {} would be restarted, as its hash differs", container.name),
                "A kubelet older than 1.31 started it, or its image is being changed. Choose a time when that does no harm.",
            );
        }
    }
}

/// As kubectl takes it.
fn named(pod: &PodRef) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}
