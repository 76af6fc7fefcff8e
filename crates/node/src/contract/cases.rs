//! The promises. One that concerns an ability which the backend does not claim is kept.

use std::{sync::Arc, time::Duration};

use ferrolet_api::path;
use ferrolet_backend::{
    ContainerId, ContainerState, ContainerTarget, Error, Feature, LogOptions, OrEmpty, ResolvedPod, SubmittedPod,
    api::{ContainerStatus, Pod},
};
use futures_util::{TryStreamExt, future::LocalBoxFuture};
use serde_json::{Value, json};

use super::{
    GREETING,
    Workload::{Exits, Waits},
    rig::{NODE, Outcome, Rig, ensure, failed, typed},
};
use crate::Backend;

type Case = for<'r, 'a> fn(&'r mut Rig<'a>) -> LocalBoxFuture<'r, Outcome>;

pub(super) const ALL: [(&str, Case); 10] = [
    ("its node becomes Ready", |rig| Box::pin(node_is_ready(rig))),
    ("a pod runs and is found by its UID alone", |rig| Box::pin(pod_runs(rig))),
    ("each exit is reported with its code", |rig| Box::pin(exits_are_reported(rig))),
    ("a pod that it never had is absent and can be deleted", |rig| Box::pin(stranger_is_absent(rig))),
    ("pods of one name are told apart", |rig| Box::pin(names_are_reused(rig))),
    ("its logs are the container's output", |rig| Box::pin(logs_are_output(rig))),
    ("init containers run first", |rig| Box::pin(init_runs_first(rig))),
    ("restarts are counted", |rig| Box::pin(restarts_are_counted(rig))),
    ("it declares Feature::Updates if and only if it takes updates", |rig| Box::pin(updates_are_declared(rig))),
    ("a restarted agent adopts its pods and removes dangling ones", |rig| Box::pin(restart_changes_nothing(rig))),
];

fn is_ready(object: &Value) -> bool {
    let conditions = object["status"]["conditions"].as_array();
    conditions.into_iter().flatten().any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

fn main_of(pod: &Pod) -> Outcome<&ContainerStatus> {
    let status = pod.status.as_ref().and_then(|status| status.container_statuses.or_empty().first());
    status.ok_or_else(|| "the pod has no container status".to_owned())
}

fn claims(rig: &Rig<'_>, feature: Feature) -> Outcome<bool> {
    Ok(rig.backend()?.capabilities().features.contains(&feature))
}

async fn run_waiter(rig: &Rig<'_>, name: &str) -> Outcome<Arc<Pod>> {
    let pod = rig.submit(rig.draft(name, "Never", Waits))?;
    rig.wait(&pod, "be ready", is_ready).await
}

async fn ensure_runs_once(rig: &Rig<'_>, pod: &Arc<Pod>) -> Outcome {
    let states = rig.states(pod).await?;
    ensure(matches!(states[..], [ContainerState::Running { .. }]), &format!("asked by UID, it shows {states:?}"))
}

async fn node_is_ready(rig: &Rig<'_>) -> Outcome {
    let look = async || {
        let node = rig.api.get(&path::core("nodes", None, NODE)).unwrap_or_default();
        ensure(is_ready(&node), &format!("its conditions are {:#}", node["status"]["conditions"]))?;
        ensure(node["status"]["capacity"]["pods"].is_string(), "it has no capacity of `pods`, so none is scheduled")
    };
    rig.eventually("the node to be usable", look).await
}

async fn pod_runs(rig: &Rig<'_>) -> Outcome {
    let pod = run_waiter(rig, "waiter").await?;
    ensure_runs_once(rig, &pod).await?;
    ensure(rig.is_listed(&pod).await? != Some(false), "`pods` leaves it out")
}

async fn exits_are_reported(rig: &Rig<'_>) -> Outcome {
    for (name, code, phase) in [("succeeds", 0, "Succeeded"), ("fails", 3, "Failed")] {
        let pod = rig.run(rig.draft(name, "Never", Exits(code)), phase).await?;
        let shown = main_of(&pod)?.state.as_ref().and_then(|state| state.terminated.as_ref()).map(|end| end.exit_code);
        ensure(shown == Some(code), &format!("the exit code {code} is shown as {shown:?}"))?;
    }
    Ok(())
}

async fn stranger_is_absent(rig: &Rig<'_>) -> Outcome {
    let pod = typed(rig.draft("stranger", "Never", Waits))?;
    ensure(rig.states(&pod).await?.is_empty(), "it shows containers")?;
    let delete = async || {
        let outcome = match rig.backend()? {
            Backend::Containers(runtime) => {
                let id = ContainerId::from("never-started");
                forgive_absence(runtime.stop(&id, Duration::ZERO).await).and(forgive_absence(runtime.remove(&id).await))
            }
            Backend::Pods(provider) => {
                let submitted = SubmittedPod { pod: Arc::clone(&pod), handle: None };
                forgive_absence(provider.delete(&submitted, Duration::ZERO).await)
            }
        };
        outcome.map_err(|error| format!("it fails: {error}"))
    };
    rig.eventually("its deletion to succeed or give Error::NotFound", delete).await
}

fn forgive_absence(outcome: Result<(), Error>) -> Result<(), Error> {
    match outcome {
        Err(Error::NotFound(_)) => Ok(()),
        other => other,
    }
}

async fn names_are_reused(rig: &Rig<'_>) -> Outcome {
    let first = run_waiter(rig, "namesake").await?;
    rig.delete(&first, Some(0));
    let second = run_waiter(rig, "namesake").await?;
    rig.wait_released(&first).await?;
    ensure_runs_once(rig, &second).await
}

async fn logs_are_output(rig: &Rig<'_>) -> Outcome {
    let pod = run_waiter(rig, "greeter").await?;
    let id = main_of(&pod)?.container_id.as_ref().and_then(|id| id.split_once("://")).map_or("", |(_, id)| id).into();
    let (backend, target) = (rig.backend()?.node(), ContainerTarget { pod: Arc::clone(&pod), name: "main".into(), id });
    let read = async || {
        let chunks = match backend.logs(&target, &LogOptions::default()).await {
            Err(Error::Unsupported) => return Ok(()),
            stream => stream.map_err(failed("logs"))?.map_ok(|chunk| chunk.to_vec()),
        };
        let bytes = chunks.try_concat().await.map_err(|error| format!("the stream failed: {error}"))?;
        let text = String::from_utf8_lossy(&bytes);
        ensure(text.contains(GREETING), &format!("it holds {text:?}"))
    };
    rig.eventually("the greeting in the log", read).await
}

async fn init_runs_first(rig: &Rig<'_>) -> Outcome {
    if !claims(rig, Feature::InitContainers)? {
        return Ok(());
    }
    for (name, code, phase) in [("prepared", 0, "Running"), ("unprepared", 3, "Failed")] {
        let mut draft = rig.draft(name, "Never", Waits);
        draft["spec"]["initContainers"] = json!([rig.container("init", Exits(code))]);
        let status = json!(rig.run(draft, phase).await?.status);
        let shown = &status["initContainerStatuses"][0]["state"];
        ensure(shown["terminated"]["exitCode"] == code, &format!("in a {phase} pod the init container is {shown}"))?;
    }
    Ok(())
}

async fn restarts_are_counted(rig: &Rig<'_>) -> Outcome {
    if matches!(rig.backend()?, Backend::Pods(_)) && !claims(rig, Feature::Restarts)? {
        return Ok(());
    }
    let pod = rig.submit(rig.draft("crasher", "OnFailure", Exits(3)))?;
    let restarted = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64() >= Some(1);
    rig.wait(&pod, "be restarted", restarted).await.map(drop)
}

async fn updates_are_declared(rig: &Rig<'_>) -> Outcome {
    let Backend::Pods(provider) = rig.backend()? else { return Ok(()) };
    let unchanged = ResolvedPod { pod: run_waiter(rig, "updated").await?, ..ResolvedPod::default() };
    match (provider.update(&unchanged).await, claims(rig, Feature::Updates)?) {
        (Err(Error::Unsupported), false) => Ok(()),
        (_, false) => Err("`update` is implemented, and would never be called".to_owned()),
        (outcome, true) => outcome.map_err(failed("update")).and(ensure_runs_once(rig, &unchanged.pod).await),
    }
}

async fn restart_changes_nothing(rig: &mut Rig<'_>) -> Outcome {
    let (kept, dangling) = (run_waiter(rig, "kept").await?, run_waiter(rig, "dangling").await?);
    let can_list = rig.is_listed(&dangling).await?.is_some();
    rig.stop().await;
    if can_list {
        rig.delete(&dangling, Some(0));
    }
    rig.start().await;
    // By the time that a new pod runs, the agent has looked at the old ones.
    run_waiter(rig, "newcomer").await?;
    if can_list {
        rig.wait_released(&dangling).await?;
    }
    ensure_runs_once(rig, &kept).await?;
    let after = rig.wait(&kept, "stay ready", is_ready).await?;
    let (before, after) = (main_of(&kept)?, main_of(&after)?);
    ensure(before == after, &format!("the status went from {} to {}", json!(before), json!(after)))
}
