//! Plays a scenario again and again, with something going wrong at each of its calls in turn and then at random, and
//! requires that it always comes out as it does undisturbed.
//!
//! A call is known by what it asks and by how many like it came before, and all jitter is seeded, so a schedule that
//! fails does so on every run.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use ferrolet_api::fake;
use ferrolet_node::{Error, Health, Pressure};
use ferrolet_sim::{self as sim, Effect, Op, SimSettings};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use crate::rig::{Rig, Scripts, condition, container_statuses, path, text};

/// The name of every scenario's pod.
pub const POD: &str = "pod";
const SEEDS: u64 = 10;
/// The most that goes wrong in one random schedule.
const MISHAPS: usize = 8;
/// An agent that makes this many calls is in a hot loop, and is answered no more.
const CALL_LIMIT: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mishap {
    KillBefore,
    KillAfter,
    LoseReply,
    Fail,
    Delay,
}

const ALL: [Mishap; 5] = [Mishap::KillBefore, Mishap::KillAfter, Mishap::LoseReply, Mishap::Fail, Mishap::Delay];
const DELAY: Duration = Duration::from_millis(700);

type CallName = (String, usize);

#[derive(Debug, Clone)]
enum Schedule {
    Undisturbed,
    Once(CallName, Mishap),
    Random(u64),
}

struct Saboteur {
    schedule: Schedule,
    calls: Vec<CallName>,
    struck: Vec<(CallName, Mishap)>,
    /// The agent is as good as killed, so nothing that it asks has any effect.
    dying: bool,
    death: Arc<Notify>,
}

impl Saboteur {
    fn decide(&mut self, label: String, possible: impl Fn(Mishap) -> bool) -> Option<Mishap> {
        if self.dying || self.calls.len() >= CALL_LIMIT {
            return Some(Mishap::KillBefore);
        }
        let earlier = self.calls.iter().filter(|(other, _)| *other == label).count();
        let call = (label, earlier);
        self.calls.push(call.clone());
        let mishap = match &self.schedule {
            Schedule::Undisturbed => None,
            Schedule::Once(chosen, mishap) => (*chosen == call).then_some(*mishap),
            Schedule::Random(seed) => {
                let mut hasher = DefaultHasher::new();
                (seed, &call).hash(&mut hasher);
                let roll = fastrand::Rng::with_seed(hasher.finish()).usize(..ALL.len() * 8);
                ALL.get(roll).copied().filter(|_| self.struck.len() < MISHAPS)
            }
        };
        let mishap = mishap.filter(|mishap| possible(*mishap))?;
        self.struck.push((call, mishap));
        if matches!(mishap, Mishap::KillBefore | Mishap::KillAfter) {
            self.dying = true;
            self.death.notify_one();
        }
        Some(mishap)
    }
}

fn install(saboteur: &Arc<Mutex<Saboteur>>, rig: &Rig) {
    let (at_runtime, at_api, runtime) = (Arc::clone(saboteur), Arc::clone(saboteur), rig.sim.clone());
    rig.sim.set_faults(move |call| {
        if call.op == Op::CreateSandbox {
            // From here on, a pod that was admitted again would be refused.
            runtime
                .set_health(Health { pressure: Pressure { disk: true, ..Pressure::default() }, ..Health::default() });
        }
        // A hook that fails is a cause of its own, with its own outcome.
        let possible = |mishap| call.op != Op::Run || !matches!(mishap, Mishap::Fail | Mishap::LoseReply);
        match at_runtime.lock().decide(format!("{:?} {} {}", call.op, call.pod, call.name), possible) {
            None => sim::Fault::Serve,
            Some(Mishap::KillBefore) => sim::Fault::HangBefore,
            Some(Mishap::KillAfter) => sim::Fault::HangAfter,
            Some(Mishap::LoseReply) => sim::Fault::LoseReply,
            Some(Mishap::Fail) => sim::Fault::Fail(Error::failed("out of luck")),
            Some(Mishap::Delay) => sim::Fault::Delay(DELAY),
        }
    });
    rig.api.set_faults(move |call| match at_api.lock().decide(format!("{} {}", call.method, call.path), |_| true) {
        None => fake::Fault::Serve,
        Some(Mishap::KillBefore) => fake::Fault::Hang,
        Some(Mishap::KillAfter | Mishap::LoseReply) => fake::Fault::LoseReply,
        Some(Mishap::Fail) => fake::Fault::Refuse(500),
        Some(Mishap::Delay) => fake::Fault::Delay(DELAY),
    });
}

/// What must not depend on the schedule.
struct Outcome {
    /// How often each thing happened in the runtime.
    effects: BTreeMap<String, usize>,
    /// How often the pod was seen to become ready.
    ready_spells: usize,
}

impl Outcome {
    fn of(rig: &Rig) -> Self {
        let mut effects = BTreeMap::new();
        for entry in rig.sim.journal() {
            let count = effects.entry(format!("{}: {}", entry.pod.uid, entry.effect)).or_default();
            // A hook runs at least once, as under the kubelet.
            *count = if matches!(entry.effect, Effect::HookRun(..)) { 1 } else { *count + 1 };
        }
        // Each agent gets a token of its own.
        effects.retain(|line, _| !line.contains("updated volume"));

        let (history, mut ready_spells) = (rig.api.history(&path(POD)), 0);
        let pairs = history.windows(2).map(|pair| (&pair[0].object, &pair[1].object));
        for (before, after) in pairs.filter(|(before, after)| before["metadata"]["uid"] == after["metadata"]["uid"]) {
            let (was, is) = (condition(before, "Ready"), condition(after, "Ready"));
            let changed = ["status", "lastTransitionTime"].iter().any(|field| was[field] != is[field]);
            ready_spells += usize::from(is["status"] == "True" && changed);

            let (old, new) = (&before["status"], &after["status"]);
            assert!(old["startTime"].is_null() || old["startTime"] == new["startTime"], "the start time moved");
            let rank = |phase| ["Pending", "Running"].iter().position(|each| *each == text(phase)).unwrap_or(2);
            let onward = rank(&old["phase"]) < rank(&new["phase"]);
            assert!(onward || old["phase"] == new["phase"], "the phase went back: {:#?}", rig.past(POD));
            for (old, new) in container_statuses(before).zip(container_statuses(after)) {
                assert!(old["restartCount"].as_u64() <= new["restartCount"].as_u64(), "a restart count fell");
            }
        }
        Self { effects, ready_spells }
    }
}

/// One playing of a scenario, which ends with its pod deleted.
async fn play(scripts: Scripts, scenario: &impl AsyncFn(&Rig), saboteur: &Arc<Mutex<Saboteur>>) -> Outcome {
    let mut rig = Rig::idle(SimSettings::default(), scripts);
    rig.tune = |settings| settings.events.queue = 0;
    if let Schedule::Random(seed) = saboteur.lock().schedule {
        fastrand::seed(seed);
    }
    install(saboteur, &rig);
    let death = Arc::clone(&saboteur.lock().death);
    let supervise = async {
        loop {
            rig.start();
            death.notified().await;
            // The fatal call still has its effect.
            sleep(Duration::from_millis(1)).await;
            rig.kill().await;
            sleep(Duration::from_millis(300)).await;
            saboteur.lock().dying = false;
        }
    };
    let user = async {
        scenario(&rig).await;
        rig.until(POD, "gone").await;
        rig.until_empty().await;
    };
    tokio::select! {
        biased;
        () = user => {}
        () = supervise => {}
    }
    Outcome::of(&rig)
}

/// Plays the scenario under one schedule, compares it with the `usual` outcome and number of calls, and gives its own.
fn check(
    scripts: Scripts,
    scenario: &impl AsyncFn(&Rig),
    schedule: Schedule,
    usual: Option<&(Outcome, Vec<CallName>)>,
) -> (Outcome, Vec<CallName>) {
    let saboteur = Saboteur { schedule, calls: Vec::new(), struck: Vec::new(), dying: false, death: Arc::default() };
    let saboteur = Arc::new(Mutex::new(saboteur));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let checked = catch_unwind(AssertUnwindSafe(|| {
        let outcome = runtime.expect("a runtime").block_on(play(scripts, scenario, &saboteur));
        let Saboteur { calls, struck, .. } = &*saboteur.lock();
        if let Some((usual, usual_calls)) = usual {
            assert_eq!(outcome.effects, usual.effects);
            // The gap before a new image's run is usually too short to show, and a mishap may lengthen it.
            let gaps = usual.effects.keys().filter(|line| line.ends_with("pulled app:2")).count();
            assert!(outcome.ready_spells <= usual.ready_spells + gaps, "readiness flapped");
            assert!(calls.len() <= usual_calls.len() + 40 * struck.len().max(1), "too many calls: {calls:?}");
        }
        (outcome, calls.clone())
    }));
    checked.unwrap_or_else(|_| {
        let Saboteur { schedule, struck, .. } = &*saboteur.lock();
        panic!("the schedule {schedule:?} failed; it struck {struck:?}")
    })
}

/// Plays a scenario under every schedule. Single mishaps strike the calls about pods, or every call with `node_too`.
pub fn explore(scripts: Scripts, node_too: bool, scenario: impl AsyncFn(&Rig)) {
    let usual = check(scripts, &scenario, Schedule::Undisturbed, None);
    let about_pods = |label: &str| label.contains(" pod") || label.contains("/pods/") || label.ends_with("/token");
    let struck = usual.1.iter().filter(|(label, _)| node_too || about_pods(label));
    let single = struck.flat_map(|call| {
        // With a call that only reads, before is the same as after.
        let reads = ["Observe ", "Image ", "Probe ", "GET "].iter().any(|kind| call.0.starts_with(kind));
        let mishaps = if reads { &[Mishap::KillBefore, Mishap::LoseReply] } else { &ALL[..4] };
        mishaps.iter().map(|mishap| Schedule::Once(call.clone(), *mishap))
    });
    for schedule in single.chain((0..SEEDS).map(Schedule::Random)) {
        check(scripts, &scenario, schedule, Some(&usual));
    }
}
