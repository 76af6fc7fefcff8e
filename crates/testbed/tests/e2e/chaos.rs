//! Pods come and go while the agent, the runtime and the API server are killed and frozen.
//!
//! The seed fixes the pods and the faults, but not how they interleave. `FERROLET_CHAOS_PODS` and `FERROLET_CHAOS_SEED`
//! set the size and the seed.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::Duration;
use std::{env, fs};

use anyhow::Context;
use fastrand::Rng;
use ferrolet_testbed::{AGENT, API_SERVER, CONTAINERD};

use crate::harness::*;

pub const CASES: &[Case] =
    &[case!(nothing_runs_twice_and_nothing_is_left).alone().stock_fails("counts an interrupted start as a restart")];

const PODS_AT_ONCE: usize = 6;
/// What a rested agent may hold beyond what it did before the run: connections, and caches of bounded size.
const SPARE_DESCRIPTORS: usize = 4;
const SPARE_MEMORY_KIB: u64 = 4096;

/// Stands for containerd, or for the supervisor of the built-in runtime.
const RUNTIME: &str = CONTAINERD;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(&'static str),
    Freeze(&'static str),
}

const OTHER_FAULTS: [Fault; 5] = [
    Fault::Freeze(AGENT),
    Fault::Kill(RUNTIME),
    Fault::Freeze(RUNTIME),
    Fault::Kill(API_SERVER),
    Fault::Freeze(API_SERVER),
];

/// What a pod does, and how it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Succeeds,
    Fails,
    SucceedsAtSecondTry,
    Serves,
    ServesAndIsForced,
    IsDeletedWhileStarting,
}

const LIVES: [Life; 6] = [
    Life::Succeeds,
    Life::Fails,
    Life::SucceedsAtSecondTry,
    Life::Serves,
    Life::ServesAndIsForced,
    Life::IsDeletedWhileStarting,
];

struct Run<'a> {
    t: &'a Test<'a>,
    seed: u64,
    pods: AtomicU64,
    /// Goes up as the runtime is killed and again when it is back, so it is odd in between.
    runtime_crashes: AtomicU64,
    /// Pods whose start a crash of the runtime spoiled.
    spoiled: AtomicU64,
}

fn nothing_runs_twice_and_nothing_is_left(t: &Test) -> Result<()> {
    let setting =
        |name: &str, default| env::var(name).map_or(Ok(default), |text| text.parse()).context(name.to_owned());
    let (size, seed) = (setting("FERROLET_CHAOS_PODS", 40)?, setting("FERROLET_CHAOS_SEED", 1)?);
    let run = Run { t, seed, pods: 0.into(), runtime_crashes: 0.into(), spoiled: 0.into() };
    t.add("configmaps", "map", json!({"data": {"key": "value"}}))?;
    t.add("secrets", "secret", json!({"stringData": {"key": "value"}}))?;

    let nothing = traces(t)?;
    let resident = t.start("resident", run.spec("resident", Life::Serves))?;
    // Whatever the agent sets up on first use is then part of the baseline.
    run.storm(LIVES.len() as u64, &[])?;
    let (descriptors, memory) = holdings(t)?;

    let with_agent_kills = [[Fault::Kill(AGENT); 5], OTHER_FAULTS].concat();
    run.storm(size / 2, &with_agent_kills)?;
    // A kill would hide a leak, so one agent lives through the second half.
    run.storm(size, &OTHER_FAULTS)?;

    assert_eq!(instances(&t.wait_ready("resident")?), instances(&resident));
    assert_eq!(t.lines("resident.main").len(), 1);
    let after = eventually("the agent to give back what it took", || {
        let after = holdings(t)?;
        ensure!(after.0 <= descriptors + SPARE_DESCRIPTORS, "it has {} descriptors, and had {descriptors}", after.0);
        ensure!(after.1 <= memory + SPARE_MEMORY_KIB, "it has {} KiB, and had {memory}", after.1);
        Ok(after)
    })?;
    t.delete("resident")?;
    eventually("every trace of the pods to go", || {
        let left: Vec<_> = traces(t)?.difference(&nothing).cloned().collect();
        ensure!(left.is_empty(), "these are left: {left:#?}");
        Ok(())
    })?;
    println!(
        "{} pods, {} spoiled by {} runtime crashes; descriptors {descriptors} -> {}, memory {memory} -> {} KiB",
        run.pods.load(SeqCst),
        run.spoiled.load(SeqCst),
        run.runtime_crashes.load(SeqCst) / 2,
        after.0,
        after.1
    );
    Ok(())
}

impl Run<'_> {
    /// Churns until the run has had `total` pods, and each of `faults` has struck at least once.
    fn storm(&self, total: u64, faults: &[Fault]) -> Result<()> {
        let (all_struck, failed) = (AtomicBool::new(faults.is_empty()), AtomicBool::new(false));
        let goes_on = || !failed.load(SeqCst) && (self.pods.load(SeqCst) < total || !all_struck.load(SeqCst));
        let churn = || {
            while goes_on() {
                let number = self.pods.fetch_add(1, SeqCst);
                let lived = self.live(number).with_context(|| format!("pod-{number}, with seed {}", self.seed));
                lived.inspect_err(|_| failed.store(true, SeqCst))?;
            }
            Ok(())
        };
        let strike = || {
            let (mut random, mut deck) = (Rng::with_seed(self.seed ^ total), faults.to_vec());
            while !deck.is_empty() && goes_on() {
                random.shuffle(&mut deck);
                for fault in deck.iter().take_while(|_| goes_on()) {
                    self.strike(*fault, &mut random).inspect_err(|_| failed.store(true, SeqCst))?;
                }
                all_struck.store(true, SeqCst);
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..PODS_AT_ONCE).map(|_| scope.spawn(churn)).collect();
            let outcomes = workers.into_iter().map(|worker| worker.join().ok().context("a worker panicked")?);
            [strike()].into_iter().chain(outcomes).collect()
        })
    }

    fn strike(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        let cluster = self.t.cluster;
        sleep(Duration::from_millis(random.u64(200..2500)));
        let length = Duration::from_millis(random.u64(0..1500));
        match fault {
            Fault::Freeze(RUNTIME) if self.t.is_builtin() => {
                cluster.signal_supervisor("STOP")?;
                sleep(length);
                cluster.signal_supervisor("CONT")
            }
            // The agent starts the next one itself.
            Fault::Kill(RUNTIME) if self.t.is_builtin() => {
                self.runtime_crashes.fetch_add(1, SeqCst);
                cluster.signal_supervisor("KILL")?;
                self.runtime_crashes.fetch_add(1, SeqCst);
                Ok(())
            }
            Fault::Freeze(name) => {
                cluster.service(name).freeze()?;
                sleep(length);
                cluster.service(name).thaw()
            }
            Fault::Kill(name) => {
                let count = || self.runtime_crashes.fetch_add((name == RUNTIME).into(), SeqCst);
                ensure!(cluster.service(name).is_running()?, "{name} had ended by itself");
                count();
                cluster.service(name).kill()?;
                sleep(length);
                cluster.service(name).start()?;
                match name {
                    RUNTIME => cluster.wait_for_containerd()?,
                    API_SERVER => cluster.wait_for_api_server()?,
                    _ => {}
                }
                count();
                Ok(())
            }
        }
    }

    /// Each run of a container adds a line to a file of its own.
    fn spec(&self, name: &str, life: Life) -> Value {
        let (policy, rest) = match life {
            Life::Succeeds => ("Never", "exit 0".to_owned()),
            Life::Fails => ("Never", "exit 3".to_owned()),
            Life::SucceedsAtSecondTry => ("OnFailure", format!("[ $(wc -l </out/{name}.main) -gt 1 ]")),
            _ => ("Always", SLEEP.to_owned()),
        };
        let volumes = json!([
            {"name": "ram", "emptyDir": {"medium": "Memory"}},
            {"name": "map", "configMap": {"name": "map"}},
            {"name": "secret", "secret": {"secretName": "secret"}},
        ]);
        let mounts = json!([
            {"name": "ram", "mountPath": "/ram"},
            {"name": "map", "mountPath": "/key", "subPath": "key"},
            {"name": "secret", "mountPath": "/secret"},
        ]);
        let main = container("main", &format!("echo >>/out/{name}.main; {rest}"), json!({"volumeMounts": mounts}));
        let init = container("init", &format!("echo >>/out/{name}.init"), json!({}));
        self.t.sharing(json!({
            "restartPolicy": policy,
            "terminationGracePeriodSeconds": 2,
            "initContainers": [init],
            "containers": [main],
            "volumes": volumes,
        }))
    }

    /// Takes one pod from its creation to its removal. Any call may find the API server down.
    fn live(&self, number: u64) -> Result<()> {
        let (t, name) = (self.t, &format!("pod-{number}"));
        let mut random = Rng::with_seed(self.seed.rotate_left(32) ^ number);
        let life = LIVES[random.usize(..LIVES.len())];
        let crashes = self.runtime_crashes.load(SeqCst);
        let runtime_crashed = || crashes % 2 == 1 || self.runtime_crashes.load(SeqCst) != crashes;
        eventually("the pod to be created", || t.get(name).or_else(|_| t.create(name, self.spec(name, life))))?;

        let mut allowed_runs = [1, 1];
        if life == Life::IsDeletedWhileStarting {
            sleep(Duration::from_millis(random.u64(0..1000)));
        } else {
            let settled = |pod: &Value| match life {
                Life::Serves | Life::ServesAndIsForced => ready(pod),
                _ => phase("Succeeded")(pod) || phase("Failed")(pod),
            };
            let pod = t.wait(name, "settled", settled)?;
            let statuses = [status_of(&pod, "init"), main_of(&pod)];
            allowed_runs = statuses.map(|status| status["restartCount"].as_u64().unwrap_or_default() + 1);
            let expected = [1, if life == Life::SucceedsAtSecondTry { 2 } else { 1 }];
            let code = main_of(&pod)["state"]["terminated"]["exitCode"].as_i64().unwrap_or_default();
            let ended_right = code == if life == Life::Fails { 3 } else { 0 } && phase("Failed")(&pod) == (code != 0);
            // A status shows only the last two runs, so an earlier one that never began shows in the count alone.
            let never_began = life == Life::SucceedsAtSecondTry && self.runs(name)[1] < allowed_runs[1];
            let went_right = ended_right && allowed_runs == expected;
            // A runtime that comes back may not know a container's state, and only an event tells of that.
            let was_unknown = || !went_right && t.wait_event(name, "Killing", r#""unknown" state"#).is_ok();
            if runtime_crashed() && (never_began || statuses.into_iter().any(lost_by_runtime) || was_unknown()) {
                self.spoiled.fetch_add(1, SeqCst);
            } else {
                ensure!(went_right, "it {life:?}, but its status is {}", pod["status"]);
                until("each run in the status to be a real one", || Ok(self.runs(name) >= expected))?;
            }
        }

        let grace = if life == Life::ServesAndIsForced { 0 } else { 2 };
        eventually("the pod's deletion to be accepted", || t.delete_within(name, grace))?;
        t.wait_gone(name).with_context(|| {
            let (pod, stuck) = (t.get(name).unwrap_or_default(), "busybox ps -o pid,ppid,stat,args | cut -c-200");
            let (held, processes) = (t.runtime_containers(&pod), t.cluster.shell(stuck).unwrap_or_default());
            format!(
                "it {life:?}, its status is {}, the runtime holds {held:?}, and these run:\n{processes}",
                pod["status"]
            )
        })?;
        // Nobody saw this one's restart count, which a crash of the runtime may have raised.
        let is_unknown = life == Life::IsDeletedWhileStarting && runtime_crashed();
        let runs = self.runs(name);
        let is_within = runs[0] <= allowed_runs[0] && runs[1] <= allowed_runs[1];
        ensure!(is_unknown || is_within, "it {life:?}, and its containers ran {runs:?} times, not {allowed_runs:?}");
        Ok(())
    }

    fn runs(&self, name: &str) -> [u64; 2] {
        ["init", "main"].map(|container| self.t.lines(&format!("{name}.{container}")).len() as u64)
    }
}

/// Whether the runtime says that it failed to start a container, or lost it.
fn lost_by_runtime(status: &Value) -> bool {
    let reasons = ["state", "lastState"].map(|state| text(&status[state]["terminated"]["reason"]));
    reasons.iter().any(|reason| ["StartError", "Unknown", "ContainerStatusUnknown"].contains(reason))
}

/// The mounts, cgroups, directories and processes that pods have on the node.
fn traces(t: &Test) -> Result<BTreeSet<String>> {
    let script = "grep -o ' /var/lib/kubelet/pods/[^ ]*' /proc/self/mountinfo
        grep -o ' /run/\\(ferrolet\\|netns\\)/[^ ]*' /proc/self/mountinfo
        find /var/lib/kubelet/builtin/containers /var/lib/kubelet/builtin/sandboxes -mindepth 1 -maxdepth 1
        find /sys/fs/cgroup -path '*kubepods*' -name '*pod*-*' -type d -prune
        find /var/lib/kubelet/pods /var/log/pods /var/log/containers -mindepth 1 -maxdepth 1
        grep -ls '/ou[t]/pod-' /proc/[0-9]*/cmdline
        true";
    Ok(t.cluster.run(t.cluster.command("sh").args(["-c", script]))?.lines().map(String::from).collect())
}

/// The agent's open descriptors, and its own memory in KiB.
fn holdings(t: &Test) -> Result<(usize, u64)> {
    let process = format!("/proc/{}", t.cluster.service(AGENT).pid()?);
    let status = fs::read_to_string(format!("{process}/status"))?;
    let memory = status.lines().find_map(|line| words(line.strip_prefix("RssAnon:")?).first()?.parse().ok());
    Ok((fs::read_dir(format!("{process}/fd"))?.count(), memory.context("the agent has no RssAnon")?))
}
