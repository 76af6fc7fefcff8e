//! One node of the fleet: its simulated machine, and the task that runs the core on it between outages.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use ferrolet_backend::{Feature, Timestamp};
use ferrolet_formats::Quantity;
use ferrolet_node::{Backend, Clock, HeartbeatSettings, Node, NodeControl, NodeSettings};
use ferrolet_sim::{SimRuntime, SimSettings};
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    blueprint::Blueprint,
    commons::Commons,
    eviction,
    outage::{Kind, Spell},
    script::script,
};

/// How long a node that cannot register holds up the next.
const START_PATIENCE: Duration = Duration::from_secs(10);

/// A node that runs until this is dropped.
pub struct Member {
    pub machine: SimRuntime,
    _task: AbortOnDropHandle<()>,
}

impl Member {
    pub fn start(commons: &Arc<Commons>, Blueprint { description, mut heartbeat }: Blueprint) -> Self {
        let pods = description.capacity.get("pods").and_then(|pods| Quantity::parse(&pods.0).ok());
        heartbeat.pod_cidrs = vec![commons.take_range(pods.unwrap_or_default().value())];
        heartbeat.ips = vec![commons.fleet.ip];
        // The machine says when its health changes, so this only brings the list of images up to date.
        heartbeat.ping_interval = Duration::from_mins(1);

        let mut settings = SimSettings { node: description, keep_history: false, ..SimSettings::default() };
        settings.capabilities.features.extend([Feature::CsiVolumes, Feature::ResourceClaims]);
        let shared = Arc::clone(commons);
        let machine = SimRuntime::new((Instant::now(), Timestamp::now()), settings, move |pod, container, attempt| {
            script(&shared.fleet.scenario.rules, &shared.dice, pod, container, attempt)
        });
        let task = tokio::spawn(live(Arc::clone(commons), machine.clone(), Box::new(heartbeat)));
        Self { machine, _task: AbortOnDropHandle::new(task) }
    }
}

async fn live(commons: Arc<Commons>, machine: SimRuntime, heartbeat: Box<HeartbeatSettings>) {
    let now = || commons.began.elapsed();
    loop {
        let spells = next_spells(&commons, &heartbeat.name, &heartbeat.labels);
        let spell = spells.iter().min_by_key(|it| it.from).copied();
        let up_for = spell.map_or(Duration::MAX, |spell| spell.from.saturating_sub(now()));
        if !up_for.is_zero() {
            // The node never ends by itself.
            let _ = timeout(up_for, serve(&commons, &machine, &heartbeat)).await;
        }
        let Some(Spell { until, .. }) = spell else { continue };
        // The reboot may be another outage's, which falls within this one.
        let reboots = spells.iter().filter(|it| it.kind == Kind::Reboot && it.from < until);
        if let Some(from) = reboots.map(|it| it.from).min() {
            sleep(from.saturating_sub(now())).await;
            machine.reboot();
        }
        sleep(until.saturating_sub(now())).await;
    }
}

/// One for each outage that is still to strike the node.
fn next_spells(commons: &Commons, name: &str, labels: &BTreeMap<String, String>) -> Vec<Spell> {
    let own = commons.fleet.scenario.outages.iter().enumerate().filter(|(_, outage)| outage.covers(name, labels));
    let now = commons.began.elapsed();
    own.filter_map(|(index, outage)| outage.next(now, &commons.dice, &format!("{name}/{index}"))).collect()
}

async fn serve(commons: &Commons, machine: &SimRuntime, heartbeat: &HeartbeatSettings) {
    let place = commons.gate.enter().await;
    let (control, running) = {
        let node = Box::pin(build(commons, machine, heartbeat)).await;
        (node.control(), Box::pin(node.run()))
    };
    let beside = async {
        // A node that is slow to register goes on trying, outside the gate.
        let _ = timeout(START_PATIENCE, registered(&control)).await;
        drop(place);
        eviction::guard(machine, &control, &heartbeat.name).await;
    };
    tokio::join!(running, beside);
}

async fn build(commons: &Commons, machine: &SimRuntime, heartbeat: &HeartbeatSettings) -> Node {
    let server = OptionFuture::from(commons.fleet.server.as_ref().map(|model| model.another())).await.transpose();
    let server = server.unwrap_or_else(|error| {
        tracing::warn!(
            node = heartbeat.name,
            error = ferrolet_backend::error_chain(&error),
            "this node serves no logs or stats"
        );
        None
    });
    let mut settings = NodeSettings { heartbeat: heartbeat.clone(), ..NodeSettings::new("") };
    settings.clock = Clock::Anchored(machine.now(), Instant::now());
    // The machine loses no hints. This is about as often as a token is renewed.
    settings.resync_period = Duration::from_mins(40);
    Node::new(Backend::containers(machine.clone()), Some(commons.client.clone()), server, settings)
}

async fn registered(control: &NodeControl) {
    // An error means that the heartbeat is gone, and the control holds it.
    let _ = control.node().view().wait_for(|view| view.as_ref().is_some_and(|view| view.uid.is_some())).await;
}
