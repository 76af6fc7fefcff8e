//! What a plugin says about a pod, and what that means. Any field may be missing or null.

use std::collections::BTreeMap;

use ferrolet_backend::{
    ContainerState, Exit, OrEmpty, PodExt, ProvidedContainer, ProvidedPod, Timestamp,
    api::{Container, Pod},
    is_sidecar,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    #[serde(rename = "UID", alias = "uid")]
    pub uid: String,
    containers: Option<Vec<ContainerReport>>,
    init_containers: Option<Vec<ContainerReport>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerReport {
    name: String,
    state: Option<State>,
    ready: Option<bool>,
    restart_count: Option<u32>,
}

#[derive(Deserialize)]
struct State {
    terminated: Option<Details>,
    running: Option<Details>,
    waiting: Option<Details>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Details {
    exit_code: Option<i32>,
    reason: Option<String>,
    message: Option<String>,
    started_at: Option<String>,
    finished_at: Option<String>,
}

/// When each run of a pod was first seen running and ended. Times that a plugin leaves out must not move with each poll.
#[derive(Default)]
pub(crate) struct Sightings(BTreeMap<(String, u32), Times>);

#[derive(Default)]
struct Times {
    started: Option<Timestamp>,
    finished: Option<Timestamp>,
}

impl Sightings {
    /// What the pod's status already shows, as after a restart of the agent.
    pub(crate) fn published(pod: &Pod) -> Self {
        let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
        let times = lists.flat_map(OrEmpty::or_empty).filter_map(|status| {
            let state = status.state.as_ref()?;
            let (running, ended) = (state.running.as_ref(), state.terminated.as_ref());
            let started =
                running.and_then(|run| run.started_at.as_ref()).or(ended.and_then(|run| run.started_at.as_ref()));
            let finished = ended.and_then(|run| run.finished_at.as_ref());
            let times = Times { started: started.map(|time| time.0), finished: finished.map(|time| time.0) };
            Some(((status.name.clone(), status.restart_count.unsigned_abs()), times))
        });
        Self(times.collect())
    }

    fn of(&mut self, name: &str, restarts: u32) -> &mut Times {
        self.0.retain(|(other, run), _| other != name || *run == restarts);
        self.0.entry((name.to_owned(), restarts)).or_default()
    }
}

impl Report {
    fn stated(&self) -> impl Iterator<Item = (&ContainerReport, &State)> {
        let all = self.init_containers.or_empty().iter().chain(self.containers.or_empty());
        let with_state = all.filter_map(|container| Some((container, container.state.as_ref()?)));
        with_state.filter(|(_, state)| state.terminated.is_some() || state.running.is_some() || state.waiting.is_some())
    }

    /// A report without any state is how some plugins say that they do not know a pod.
    pub(crate) fn knows_pod(&self) -> bool {
        self.stated().next().is_some()
    }

    pub(crate) fn interpret(&self, pod: &Pod, sightings: &mut Sightings, now: Timestamp) -> ProvidedPod {
        let mut read = |declared: &Container| {
            let (report, state) = self.stated().find(|(report, _)| report.name == declared.name)?;
            let restarts = report.restart_count.unwrap_or(0);
            let why = state.waiting.as_ref().and_then(|waiting| {
                let reason = waiting.reason.clone().filter(|reason| !reason.is_empty())?;
                Some((reason, waiting.message.clone().unwrap_or_default()))
            });
            Some(ProvidedContainer {
                name: declared.name.clone(),
                state: state.read(sightings.of(&declared.name, restarts), now),
                waiting: why,
                // Plugins that run no probes say `false` for ever.
                ready: report.ready.filter(|_| declared.readiness_probe.is_some()),
                restarts,
            })
        };
        let mut containers: Vec<_> = pod.containers().iter().filter_map(&mut read).collect();
        let init: Vec<_> = pod.init_containers().iter().map(|declared| (declared, read(declared))).collect();

        // Many plugins say nothing of init containers. They have succeeded if what follows them has run.
        let began = containers.iter().find_map(|container| match &container.state {
            ContainerState::Running { started } => Some(*started),
            ContainerState::Exited(exit) if exit.code == 0 => Some(exit.started.unwrap_or(exit.finished)),
            _ => None,
        });
        for (declared, reported) in init {
            let inferred = began.filter(|_| !is_sidecar(declared)).map(|began| {
                let finished = *sightings.of(&declared.name, 0).finished.get_or_insert(began);
                ProvidedContainer::new(&declared.name, ContainerState::Exited(Exit { finished, ..Exit::default() }))
            });
            containers.extend(reported.or(inferred));
        }
        ProvidedPod { containers, ips: Vec::new() }
    }
}

impl State {
    fn read(&self, times: &mut Times, now: Timestamp) -> ContainerState {
        // Go's zero time, in the year 1, stands for none.
        let time = |text: &Option<String>| text.as_ref()?.parse().ok().filter(|time| *time > Timestamp::UNIX_EPOCH);
        if let Some(ended) = &self.terminated {
            times.started = time(&ended.started_at).or(times.started);
            let finished = *times.finished.insert(time(&ended.finished_at).or(times.finished).unwrap_or(now));
            let (reason, message) =
                (ended.reason.clone().unwrap_or_default(), ended.message.clone().unwrap_or_default());
            ContainerState::Exited(match ended.exit_code {
                Some(code) => Exit { code, reason, message, started: times.started, finished },
                None => Exit::unknown("The plugin reported no exit code", times.started, finished),
            })
        } else if let Some(running) = &self.running {
            ContainerState::Running {
                started: *times.started.insert(time(&running.started_at).or(times.started).unwrap_or(now)),
            }
        } else {
            ContainerState::Created
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn pod(status: Value) -> Pod {
        let spec = json!({"initContainers": [{"name": "init"}], "containers": [{"name": "app"}]});
        from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap()
    }

    fn report(state: Value) -> Report {
        let containers = json!([{"name": "app", "ready": false, "state": state}]);
        from_value(json!({"UID": "u", "containers": containers, "initContainers": null})).unwrap()
    }

    fn states(state: Value, sightings: &mut Sightings, now: i64) -> Vec<ContainerState> {
        let containers = report(state).interpret(&pod(Value::Null), sightings, at(now)).containers;
        assert!(containers.iter().all(|container| container.ready.is_none()));
        containers.into_iter().map(|container| container.state).collect()
    }

    fn exited(code: i32, started: Option<i64>, finished: i64) -> ContainerState {
        ContainerState::Exited(Exit { code, started: started.map(at), finished: at(finished), ..Exit::default() })
    }

    #[test]
    fn fills_in_what_plugins_leave_out() {
        let running = |since| vec![ContainerState::Running { started: at(since) }, exited(0, None, since)];
        let no_code = Exit::unknown("The plugin reported no exit code", None, at(100));
        for (state, expected) in [
            (json!({}), vec![]),
            (json!({"waiting": {}}), vec![ContainerState::Created]),
            (json!({"running": {"startedAt": "1970-01-01T00:00:07Z"}, "waiting": null}), running(7)),
            (json!({"running": {"startedAt": "0001-01-01T00:00:00Z"}}), running(100)),
            (json!({"running": {"startedAt": "yesterday"}}), running(100)),
            (json!({"terminated": {"exitCode": 0}}), vec![exited(0, None, 100), exited(0, None, 100)]),
            (json!({"terminated": {"exitCode": 3}}), vec![exited(3, None, 100)]),
            (json!({"terminated": {}}), vec![ContainerState::Exited(no_code)]),
        ] {
            assert_eq!(report(state.clone()).knows_pod(), !expected.is_empty());
            assert_eq!(states(state, &mut Sightings::default(), 100), expected);
        }
    }

    #[test]
    fn times_hold_still_across_polls_and_restarts() {
        let state = json!({"running": {"startedAt": "1970-01-01T00:00:07Z"}});
        let status =
            json!({"name": "app", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": state});
        let sightings = &mut Sightings::published(&pod(json!({"containerStatuses": [status]})));
        assert_eq!(states(json!({"running": {}}), sightings, 20)[0], ContainerState::Running { started: at(7) });
        for now in [30, 40] {
            assert_eq!(states(json!({"terminated": {"exitCode": 1}}), sightings, now), [exited(1, Some(7), 30)]);
        }
    }
}
