//! What keeps a pod's containers from being ready.

use ferrolet_backend::{
    OrEmpty, PodExt, RestartPolicy,
    api::{Container, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus},
    is_sidecar,
};
use ferrolet_formats::names::dns_subdomain;
use ferrolet_rules::{
    status::{container_statuses, has_condition},
    timeline::{Remark, Stage},
};

use super::{Case, Reason, Wait, exit_code, running_containers};

const VOLUME_TROUBLES: [&str; 3] = ["FailedMount", "FailedMapVolume", "FailedAttachVolume"];
const SANDBOX_TROUBLES: [&str; 4] =
    ["NetworkNotReady", "FailedCreatePodSandBox", "FailedCreatePodContainer", "FailedPrepareDynamicResources"];
/// Every kubelet gives these reasons for a container of which it has nothing more to say.
const USUAL_REASONS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// A container whose turn has come.
#[derive(Clone, Copy)]
struct Due<'a> {
    spec: &'a Container,
    status: &'a ContainerStatus,
    /// Whether it is an init container that must succeed before the next one starts.
    runs_once: bool,
}

impl Due<'_> {
    fn title(&self) -> String {
        format!("{} {}", if self.runs_once { "Init container" } else { "Container" }, self.spec.name)
    }

    fn waiting(&self) -> Option<&ContainerStateWaiting> {
        self.status.state.as_ref()?.waiting.as_ref()
    }

    fn is_being_created(&self) -> bool {
        self.waiting().is_some_and(|it| it.reason.as_deref().is_none_or(|reason| USUAL_REASONS.contains(&reason)))
    }

    fn last_end(&self) -> Option<&ContainerStateTerminated> {
        [&self.status.state, &self.status.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.as_ref())
    }
}

impl Case<'_> {
    pub(super) fn containers(&self) -> Vec<Wait> {
        let due = self.due();
        let mut waits = if due.iter().any(Due::is_being_created) { self.groundwork(&due) } else { Vec::new() };
        let held_up = !waits.is_empty();
        for container in due {
            let wait = self.container(container);
            if !(held_up && wait.reason == Reason::Starting) {
                waits.push(Wait { container: Some(container.spec.name.clone()), ..wait });
            }
        }
        if waits.is_empty() {
            let wait = Wait::new(Reason::Node, "Its containers are ready, and its node has not said that the pod is.");
            waits.push(wait.next(self.describe_node()));
        }
        let running = running_containers(self.status).join(", ");
        if waits.iter().all(|wait| wait.reason == Reason::Exited) && !running.is_empty() {
            let summary = format!("It can no longer become ready, and waits for these to exit: {running}.");
            waits.insert(0, Wait::new(Reason::Exited, summary));
        }
        // What fails comes before what only takes its time.
        waits.sort_by_key(|wait| matches!(wait.reason, Reason::Starting | Reason::Exited));
        waits
    }

    /// The containers that are not ready, without those that wait for an init container.
    fn due(&self) -> Vec<Due<'_>> {
        let (mut due, initialized) = (Vec::new(), has_condition(self.status, "Initialized"));
        for (slot, spec) in self.pod.declared_containers().enumerate() {
            let Some(status) = container_statuses(self.status).find(|status| status.name == spec.name) else {
                continue;
            };
            let is_init = slot < self.pod.init_containers().len();
            let runs_once = is_init && !is_sidecar(spec);
            if !status.ready {
                due.push(Due { spec, status, runs_once });
                if runs_once || (is_init && !initialized && status.started != Some(true)) {
                    break;
                }
            }
        }
        due
    }

    /// What all containers wait for: the volumes and the sandbox.
    fn groundwork(&self, due: &[Due<'_>]) -> Vec<Wait> {
        let mut waits =
            Vec::from_iter(self.open(Stage::Volume).filter_map(|span| Some(self.volume(span.name.as_ref()?))));
        let has_sandbox = has_condition(self.status, "PodReadyToStartContainers");
        let is_timed = self.account.timeline.as_ref().is_some_and(|timeline| timeline.outcome.is_none());
        if !is_timed {
            // The kubelet pulls only once both are there, and reports the sandbox only after that.
            let mut steps = [VOLUME_TROUBLES.as_slice(), &SANDBOX_TROUBLES, &["Pulling", "Pulled", "Started"]].concat();
            steps.retain(|step| !has_sandbox || !SANDBOX_TROUBLES.contains(step));
            match self.latest_of(&steps) {
                Some(last) if VOLUME_TROUBLES.contains(&last.reason.as_str()) => {
                    return vec![match self.pod.volumes().iter().find(|volume| names_volume(last, &volume.name)) {
                        Some(volume) => self.volume(&volume.name),
                        None => Wait::new(Reason::Volume, "It waits for a volume.").told_by(Some(last)),
                    }];
                }
                Some(last) if last.reason == "Pulling" && due.iter().any(|it| self.is_pulling(it.spec)) => {
                    return waits;
                }
                _ => {}
            }
        }
        // The sandbox is not begun while a volume is missing.
        if !has_sandbox && (waits.is_empty() || self.open(Stage::Sandbox).next().is_some()) {
            waits.push(self.sandbox());
        }
        waits
    }

    fn volume(&self, name: &str) -> Wait {
        let troubles = |remark: &Remark| VOLUME_TROUBLES.contains(&remark.reason.as_str());
        let names_any = |remark: &Remark| self.pod.volumes().iter().any(|volume| names_volume(remark, &volume.name));
        // The controller that attaches a claim's volume calls it by the persistent volume's name.
        let trouble = self
            .latest(&|remark| troubles(remark) && names_volume(remark, name))
            .or_else(|| self.latest(&|remark| troubles(remark) && !names_any(remark)));
        let wait = Wait::new(Reason::Volume, format!("It waits for volume {name}.")).told_by(trouble);
        let source = self.pod.volumes().iter().find(|volume| volume.name == name).and_then(|volume| {
            let config_map = volume.config_map.as_ref().map(|source| ("configmap", source.name.clone()));
            let secret = volume.secret.as_ref().and_then(|source| Some(("secret", source.secret_name.clone()?)));
            let claim = volume.persistent_volume_claim.as_ref().map(|source| ("pvc", source.claim_name.clone()));
            let own_claim = volume.ephemeral.as_ref().map(|_| ("pvc", format!("{}-{name}", self.pod.name())));
            config_map.or(secret).or(claim).or(own_claim)
        });
        wait.next(match source {
            // The API server takes any text for these names, and the command is there to be pasted into a shell.
            Some((kind, name)) if dns_subdomain(&name).is_err() => {
                format!("Correct the pod: no {kind} can have that name.")
            }
            Some((kind, name)) => format!("kubectl describe -n {} {kind} {name}", self.pod.namespace()),
            None => "See whether the volume's source exists. The node keeps trying.".into(),
        })
    }

    fn sandbox(&self) -> Wait {
        let Some(trouble) = self.latest_of(&SANDBOX_TROUBLES) else {
            return Wait::new(Reason::Sandbox, "It waits for its volumes, its sandbox or its network.")
                .next("If this lasts, see the logs of the node's agent and runtime.");
        };
        let (summary, next) = match trouble.reason.as_str() {
            "NetworkNotReady" => {
                ("The node has no pod network.", "See whether the CNI plugin is installed on the node.")
            }
            "FailedCreatePodSandBox" => {
                ("Its sandbox cannot be made.", "See its runtime class, and the node's CNI plugin and runtime.")
            }
            _ => ("The node cannot prepare its cgroup or its devices.", "See the logs of the agent and the drivers."),
        };
        Wait::new(Reason::Sandbox, summary).told_by(Some(trouble)).next(next)
    }

    fn latest_for(&self, container: &Container, test: &dyn Fn(&Remark) -> bool) -> Option<&Remark> {
        self.latest(&|remark| remark.container.as_ref() == Some(&container.name) && test(remark))
    }

    fn is_in(&self, stage: Stage, container: &Container) -> bool {
        self.open(stage).any(|span| span.name.as_ref() == Some(&container.name))
    }

    fn is_pulling(&self, container: &Container) -> bool {
        let last = self.latest_for(container, &|remark| ["Pulling", "Pulled"].contains(&remark.reason.as_str()));
        self.is_in(Stage::Pull, container) || last.is_some_and(|last| last.reason == "Pulling")
    }

    fn probe_failure(&self, container: &Container, kinds: &[&str]) -> Option<&Remark> {
        let of_kind = |remark: &Remark| kinds.iter().any(|kind| remark.message.contains(&format!("{kind} probe ")));
        self.latest_for(container, &|remark| remark.reason == "Unhealthy" && of_kind(remark))
    }

    fn container(&self, due: Due<'_>) -> Wait {
        let (title, logs) = (due.title(), self.logs(&due.spec.name));
        let state = due.status.state.as_ref();
        if let Some(waiting) = due.waiting() {
            self.waiting(due, waiting)
        } else if let Some(end) = state.and_then(|state| state.terminated.as_ref()) {
            let again = is_sidecar(due.spec)
                || match self.pod.restart_policy() {
                    RestartPolicy::Always => !(due.runs_once && end.exit_code == 0),
                    RestartPolicy::OnFailure => end.exit_code != 0,
                    RestartPolicy::Never => false,
                };
            let exited = Wait::new(Reason::Exited, format!("{title} has exited with {}.", exit_code(end)));
            if again { self.crash(due, logs) } else { exited.next(logs) }
        } else if due.runs_once {
            let again = due.last_end().map(|end| format!(" again, after exiting with {}", exit_code(end)));
            Wait::new(Reason::InitContainer, format!("{title} is running{}.", again.unwrap_or_default())).next(logs)
        } else if due.spec.startup_probe.is_some() && due.status.started != Some(true) {
            Wait::new(Reason::StartupProbe, format!("{title} runs, and has not passed its startup probe."))
                .told_by(self.probe_failure(due.spec, &["Startup"]))
                .next(logs)
        } else if due.spec.readiness_probe.is_some() {
            Wait::new(Reason::ReadinessProbe, format!("{title} runs, and does not pass its readiness probe."))
                .told_by(self.probe_failure(due.spec, &["Readiness"]))
                .next(logs)
        } else {
            Wait::new(Reason::Starting, format!("{title} runs, and its node does not call it ready."))
                .next(self.describe_node())
        }
    }

    fn waiting(&self, due: Due<'_>, waiting: &ContainerStateWaiting) -> Wait {
        let (title, name) = (due.title(), &due.spec.name);
        let (image, reason) =
            (due.spec.image.as_deref().unwrap_or_default(), waiting.reason.as_deref().unwrap_or_default());
        let wait = |reason, summary: String| Wait::new(reason, summary).detail(waiting.message.as_ref());
        match reason {
            _ if due.is_being_created() => self.creation(due, image),
            "CrashLoopBackOff" => self.crash(due, self.logs(name) + " --previous"),
            "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" | "SignatureValidationFailed" => {
                let secrets = if self.pod.spec().image_pull_secrets.or_empty().is_empty() {
                    "whether it needs imagePullSecrets"
                } else {
                    "the pod's imagePullSecrets"
                };
                wait(Reason::PullFailed, format!("{title} cannot pull {image}, and tries again after a back-off."))
                    .told_by(self.latest_for(due.spec, &|remark| remark.message.starts_with("Failed to pull image")))
                    .next(format!("Check the image's name, {secrets}, and that the node reaches the registry."))
            }
            "InvalidImageName" | "ErrImageNeverPull" | "ImageInspectError" => {
                wait(Reason::PullFailed, format!("{title} has no image: {reason}."))
                    .next("Check its image and imagePullPolicy.")
            }
            "CreateContainerConfigError" => wait(Reason::Configuration, format!("{title} cannot be configured."))
                .next("Create what is missing, or correct the pod. The node keeps trying."),
            "PostStartHookError" => {
                wait(Reason::StartFailed, format!("{title} failed its postStart hook.")).next("Check the hook.")
            }
            _ => wait(Reason::StartFailed, format!("{title} cannot start: {reason}."))
                .next("Check its command, mounts and security context."),
        }
    }

    fn creation(&self, due: Due<'_>, image: &str) -> Wait {
        let title = due.title();
        if self.is_pulling(due.spec) {
            Wait::new(Reason::Pulling, format!("{title} waits for the pull of {image}."))
                .next("If this lasts, check the image's size, the registry, and the node's limits on pulls.")
        } else if self.is_in(Stage::PostStart, due.spec) {
            Wait::new(Reason::Starting, format!("{title} waits for its postStart hook.")).next("Check the hook.")
        } else {
            Wait::new(Reason::Starting, format!("{title} is being created."))
        }
    }

    fn crash(&self, due: Due<'_>, logs: String) -> Wait {
        let (title, restarts, end) = (due.title(), due.status.restart_count, due.last_end());
        let code = end.map(|end| format!(" with {}", exit_code(end))).unwrap_or_default();
        let summary = format!("{title} exited{code}, and starts again after a back-off. Restarts so far: {restarts}.");
        // A probe can only be to blame if it failed during the last run.
        let began = end.and_then(|end| end.started_at.as_ref()).map(|time| time.0);
        let probe = self.probe_failure(due.spec, &["Liveness", "Startup"]).filter(|remark| Some(remark.time) >= began);
        let next = match end.and_then(|end| end.reason.as_deref()) {
            Some("OOMKilled") => {
                format!("Raise its memory limit, or see why it needs more: {logs}")
            }
            Some("StartError") => "Check its command, mounts and security context.".into(),
            _ => logs,
        };
        Wait::new(Reason::Crashing, summary)
            .detail(due.waiting().and_then(|waiting| waiting.message.as_ref()))
            .detail(end.and_then(|end| end.message.as_ref()))
            .told_by(probe)
            .next(next)
    }
}

fn names_volume(remark: &Remark, name: &str) -> bool {
    remark.message.contains(&format!("for volume \"{name}\""))
}
