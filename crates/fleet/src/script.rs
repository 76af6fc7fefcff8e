//! What makes a simulated container behave as it does: the defaults, then the scenario's rules, then annotations.

use std::{cell::LazyCell, time::Duration};

use ferrolet_backend::{
    OrEmpty, PodExt, ProbeKind,
    api::{Container, Pod},
    is_sidecar,
};
use ferrolet_rules::resources::{Bound, CPU, MEMORY};
use ferrolet_sim::{Script, Usage};
use serde::Deserialize;

use crate::{
    PREFIX,
    causes::{Cause, FOREVER, Spread},
    dice::Dice,
    selector::{Pattern, Selector},
};

/// Before `cpu` or `memory`.
const KWOK_USAGE: &str = "kwok.x-k8s.io/usage-";
/// As under kwok.
const USUAL_USAGE: Usage = Usage { millicores: 1, memory: 1 << 20 };
/// How long a container runs that is to end, if nothing says when.
const SHORT_RUN: Duration = Duration::from_secs(1);

/// Causes for the containers that match.
#[derive(Debug, Clone)]
pub struct Rule {
    pub scope: Scope,
    pub causes: Vec<Cause>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Scope {
    namespace: Pattern,
    name: Pattern,
    labels: Selector,
    image: Pattern,
    container: Option<Pattern>,
}

impl Scope {
    fn holds(&self, pod: &Pod, container: &Container) -> bool {
        self.namespace.matches(pod.namespace())
            && self.name.matches(pod.name())
            && self.labels.selects(pod.metadata.labels.as_ref())
            && self.image.matches(container.image.as_deref().unwrap_or_default())
            && self.container.as_ref().is_none_or(|name| name.matches(&container.name))
    }
}

/// Whether a pod's JSON may hold an annotation that is a cause.
pub fn may_be_annotated(json: &str) -> bool {
    json.contains(PREFIX) || json.contains(KWOK_USAGE)
}

/// The causes for one container, the weakest first. An error names the annotation.
fn gather(rules: &[Rule], pod: &Pod, container: &Container) -> Result<Vec<Cause>, String> {
    let is_regular = pod.containers().iter().any(|own| own.name == container.name);
    let reaches = |cause: &Cause, named: bool| named || is_regular || !cause.is_about_the_end();
    let mut causes = Vec::new();
    for Rule { scope, causes: own } in rules.iter().filter(|rule| rule.scope.holds(pod, container)) {
        causes.extend(own.iter().filter(|cause| reaches(cause, scope.container.is_some())).cloned());
    }
    let (mut kwoks, mut general, mut particular) = (Vec::new(), Vec::new(), Vec::new());
    for (key, text) in pod.metadata.annotations.iter().flatten() {
        let fault = |cause: String| format!("the annotation {key}: {cause}");
        let parse = |name| Cause::parse(name, text).map_err(fault);
        if let Some(name @ (CPU | MEMORY)) = key.strip_prefix(KWOK_USAGE) {
            kwoks.push(parse(name)?);
        }
        match key.strip_prefix(PREFIX).map(|name| name.split_once('.').ok_or(name)) {
            None => {}
            Some(Err(name)) => general.extend(Some(parse(name)?).filter(|cause| reaches(cause, false))),
            Some(Ok((named, name))) if named == container.name => particular.push(parse(name)?),
            Some(Ok((named, _))) if pod.declared_containers().any(|other| other.name == named) => {}
            Some(Ok((named, _))) => return Err(fault(format!("the pod has no container {named}"))),
        }
    }
    Ok([causes, kwoks, general, particular].concat())
}

/// How one run of a container goes. A bad annotation keeps it from starting, which shows in the pod's status.
pub fn script(rules: &[Rule], dice: &Dice, pod: &Pod, container: &Container, attempt: u32) -> Script {
    let causes = match gather(rules, pod, container) {
        Ok(causes) => causes,
        Err(fault) => return Script { start_error: Some(fault), ..Script::default() },
    };
    let name = LazyCell::new(|| dice.name_of(pod));
    let roll = |about: &str| dice.roll(&format!("{}/{}/{attempt}/{about}", *name, container.name));
    let time = |spread: Spread, about| match spread.pick(|| roll(about)) {
        FOREVER => Duration::MAX,
        millis => Duration::from_millis(millis),
    };

    let mut script =
        Script { usage: USUAL_USAGE, output: vec!["This container is simulated.".into()], ..Script::default() };
    let (mut code, mut failure_rate) = (None, None);
    for cause in causes {
        match cause {
            Cause::PullTime(spread) => script.pull_time = time(spread, "pull"),
            Cause::PullFailures(count) => script.pull_error = (attempt < count).then(|| "simulated failure".into()),
            Cause::StartTime(spread) => script.start_time = time(spread, "start"),
            Cause::RunTime(spread) => script.run_time = Some(time(spread, "run")),
            Cause::ExitCodes(codes) => code = codes.get(attempt as usize).or(codes.last()).copied(),
            Cause::FailureRate(rate) => failure_rate = Some(rate),
            Cause::StopTime(spread) => script.stop_time = time(spread, "stop"),
            Cause::HookTime(spread) => script.hook_time = time(spread, "hook"),
            Cause::HookExitCode(code) => script.hook_code = code.into(),
            Cause::Probe(ProbeKind::Startup, verdicts) => script.startup = verdicts,
            Cause::Probe(ProbeKind::Liveness, verdicts) => script.liveness = verdicts,
            Cause::Probe(ProbeKind::Readiness, verdicts) => script.readiness = verdicts,
            Cause::Cpu(spread) => script.usage.millicores = spread.pick(|| roll(CPU)).try_into().unwrap_or(u32::MAX),
            Cause::Memory(spread) => script.usage.memory = spread.pick(|| roll(MEMORY)),
            Cause::Logs(text) => script.output = text.lines().map(str::to_owned).collect(),
        }
    }
    if let Some(rate) = failure_rate {
        code = Some(if roll("failure") < rate { code.unwrap_or(1) } else { 0 });
    }
    let natural = natural_run_time(pod, container);
    // Where a container is meant to stay up, only a failure implies an end.
    script.run_time = script.run_time.or(natural).or(code.filter(|code| *code != 0).map(|_| SHORT_RUN));
    script.exit_code = code.unwrap_or(0).into();
    enforce_limits(&mut script, container);
    script
}

/// Init containers end at once, and the containers of a Job soon.
fn natural_run_time(pod: &Pod, container: &Container) -> Option<Duration> {
    let is_own = |all: &[Container]| all.iter().any(|own| own.name == container.name);
    let of_a_job = pod.metadata.owner_references.or_empty().iter().any(|owner| owner.kind == "Job");
    match is_own(pod.init_containers()) {
        true => (!is_sidecar(container)).then_some(Duration::ZERO),
        false => (of_a_job && is_own(pod.containers())).then_some(SHORT_RUN),
    }
}

/// The kernel's part: processor time is throttled, and a container that wants too much memory is killed.
fn enforce_limits(script: &mut Script, container: &Container) {
    let limit = |resource| Bound::Limit.of(container.resources.as_ref(), resource).filter(|limit| *limit > 0);
    if let Some(most) = limit(CPU).and_then(|most| u32::try_from(most).ok()) {
        script.usage.millicores = script.usage.millicores.min(most);
    }
    if let Some(most) = limit(MEMORY).map(i64::unsigned_abs).filter(|most| script.usage.memory > *most) {
        script.usage.memory = most;
        script.run_time = Some(script.run_time.map_or(SHORT_RUN, |time| time.min(SHORT_RUN)));
        (script.exit_code, script.exit_reason) = (137, "OOMKilled".into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: &[(&str, &str)], metadata: Value) -> Pod {
        let limits = json!({"limits": {"cpu": "1", "memory": "1Gi"}});
        let init = json!([{"name": "init"}, {"name": "side", "restartPolicy": "Always"}]);
        let spec = json!({"initContainers": init, "containers": [{"name": "app", "resources": limits}]});
        let mut pod: Pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let full = |key: &str| if key.contains('/') { key.to_owned() } else { format!("{PREFIX}{key}") };
        pod.metadata.annotations = Some(annotations.iter().map(|(key, text)| (full(key), (*text).into())).collect());
        pod
    }

    fn script_of(dice: &Dice, pod: &Pod, name: &str, attempt: u32) -> Script {
        script(&[], dice, pod, pod.declared_containers().find(|it| it.name == name).unwrap(), attempt)
    }

    #[test]
    fn ends() {
        let job = json!({"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u"}]});
        for (annotations, metadata, container, attempt, expected) in [
            (&[][..], json!({}), "app", 0, (None, 0)),
            (&[], json!({}), "init", 0, (Some(0), 0)),
            (&[], job.clone(), "app", 0, (Some(1), 0)),
            (&[], job.clone(), "side", 0, (None, 0)),
            (&[("runTime", "forever")], job.clone(), "app", 0, (Some(u64::MAX), 0)),
            (&[("exitCode", "3,0")], job, "app", 5, (Some(1), 0)),
            (&[("exitCode", "3,0")], json!({}), "app", 0, (Some(1), 3)),
            (&[("exitCode", "3,0")], json!({}), "app", 1, (None, 0)),
            (&[("exitCode", "3"), ("runTime", "9s")], json!({}), "init", 0, (Some(0), 0)),
            (&[("side.runTime", "9s")], json!({}), "side", 0, (Some(9), 0)),
            (&[("app.runTime", "9s"), ("runTime", "5s")], json!({}), "app", 0, (Some(9), 0)),
            (&[("failureRate", "1")], json!({}), "app", 0, (Some(1), 1)),
            (&[("failureRate", "0"), ("exitCode", "3")], json!({}), "app", 0, (None, 0)),
            (&[("kwok.x-k8s.io/usage-memory", "2Gi")], json!({}), "app", 0, (Some(1), 137)),
            (&[("kwok.x-k8s.io/usage-memory", "2Gi"), ("memory", "1Gi")], json!({}), "app", 0, (None, 0)),
        ] {
            let script = script_of(&Dice::new(0), &pod(annotations, metadata), container, attempt);
            let got = (script.run_time.map(|time| time.as_secs()), script.exit_code);
            assert_eq!((got, script.start_error), (expected, None), "{annotations:?} {container}#{attempt}");
        }
    }

    #[test]
    fn a_bad_annotation_is_named() {
        let bad = [("runTme", "1s"), ("runTime", "5s..1s"), ("ap.cpu", "1"), ("cpu", "-1"), ("exitCode", "256")];
        for (key, text) in bad.into_iter().chain([("readinessProbe", "maybe"), ("failureRate", "NaN")]) {
            let error = script_of(&Dice::new(0), &pod(&[(key, text)], json!({})), "app", 0).start_error;
            assert!(error.is_some_and(|error| error.contains(&format!("{PREFIX}{key}: "))), "{key}");
        }
    }

    #[test]
    fn a_seed_repeats_the_causes_whatever_names_are_generated() {
        let run = |seed, suffix: &str| {
            let dice = Dice::new(seed);
            let scripts = (0..400).map(|place| {
                let name = format!("web-{suffix}{place}");
                let metadata = json!({"generateName": "web-", "name": name, "uid": name});
                let pod = pod(&[("runTime", "10s..20s"), ("failureRate", "0.25")], metadata);
                assert_eq!(script_of(&dice, &pod, "app", 0), script_of(&dice, &pod, "app", 0));
                script_of(&dice, &pod, "app", 0)
            });
            scripts.collect::<Vec<_>>()
        };
        let scripts = run(1, "a");
        assert_eq!(scripts, run(1, "b"));
        assert_ne!(scripts, run(2, "a"));
        assert!(scripts.iter().all(|script| (10..20).contains(&script.run_time.unwrap().as_secs())));
        assert!((70..130).contains(&scripts.iter().filter(|script| script.exit_code == 1).count()));
    }
}
