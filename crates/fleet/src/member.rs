//! One node of the fleet: its simulated machine, and the task that runs the core on it between outages.

use std::{
    collections::BTreeMap,
    future::pending,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use ferrolet_api::{Client, Limiter};
use ferrolet_backend::{
    ApiQuantity, Feature, NodeDescription, Timestamp,
    api::{self, NodeSystemInfo, Taint},
};
use ferrolet_formats::Quantity;
use ferrolet_node::{Backend, Clock, HeartbeatSettings, Node, NodeControl, NodeSettings, Reservation};
use ferrolet_sim::{SimRuntime, SimSettings};
use futures_util::future::OptionFuture;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Fleet,
    board::Boards,
    causes,
    dice::Dice,
    eviction,
    outage::{Kind, Outage, Spell},
    scenario::{POOL_LABEL, ZONE_LABEL},
    traffic::Traffic,
};

/// Holds the name of the fleet that made a Node.
pub const OWNER_LABEL: &str = "fleet.ferrolet/name";
/// kwok's taint and annotation.
pub const KWOK_KEY: &str = "kwok.x-k8s.io/node";
pub const KWOK_VALUE: &str = "fake";

/// Nodes that start over ten seconds or more renew their leases evenly.
const STARTS_PER_SECOND: u32 = 100;
const STARTS_AT_ONCE: u32 = 4;
/// How long a node that cannot register holds up the next.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// Pods of a Node without a pod CIDR get their addresses from 100.64.0.0/10, which no public host has.
const POD_RANGE: (Ipv4Addr, u32) = (Ipv4Addr::new(100, 64, 0, 0), 22);

/// What all nodes share.
pub struct Commons {
    pub fleet: Fleet,
    pub client: Client,
    pub boards: Arc<Boards>,
    pub dice: Dice,
    pub gate: Gate,
    began: Instant,
    next_address: AtomicU32,
}

impl Commons {
    pub fn new(fleet: Fleet, client: &Client, traffic: Arc<Traffic>) -> Self {
        let boards = Arc::new(Boards::default());
        Self {
            client: client.fed_by(boards.clone()),
            boards,
            dice: Dice::new(fleet.scenario.seed),
            gate: Gate {
                pace: Limiter::new(STARTS_PER_SECOND, 1),
                places: Semaphore::new(STARTS_AT_ONCE as usize),
                traffic,
            },
            began: Instant::now(),
            next_address: AtomicU32::new(0),
            fleet,
        }
    }

    /// A range with room for so many pods.
    fn take_range(&self, pods: i64) -> String {
        let size = (u32::try_from(pods).unwrap_or(u32::MAX).min(65_000) + 3).next_power_of_two().max(8);
        let start = self.next_address.load(Ordering::Relaxed).next_multiple_of(size) % (1 << POD_RANGE.1);
        self.next_address.store(start + size, Ordering::Relaxed);
        format!("{}/{}", Ipv4Addr::from_bits(POD_RANGE.0.to_bits() + start), 32 - size.ilog2())
    }
}

/// Lets nodes register a few at a time.
pub struct Gate {
    pace: Limiter,
    places: Semaphore,
    traffic: Arc<Traffic>,
}

impl Gate {
    async fn enter(&self) -> SemaphorePermit<'_> {
        self.pace.take().await;
        match self.places.acquire().await {
            Ok(place) => {
                self.traffic.room().await;
                place
            }
            Err(_) => pending().await,
        }
    }

    /// Lets no more in, and waits for those that are.
    pub async fn close(&self) {
        self.places.close();
        while self.places.available_permits() < STARTS_AT_ONCE as usize {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// What a node is made from.
pub struct Blueprint {
    description: NodeDescription,
    heartbeat: HeartbeatSettings,
}

/// kwok's usual node.
fn usual_machine() -> NodeDescription {
    let mut description = NodeDescription::sized("32", "256Gi", 110);
    description.capacity.insert("ephemeral-storage".into(), ApiQuantity("1Ti".into()));
    description.system.container_runtime_version = concat!("sim://", env!("CARGO_PKG_VERSION")).into();
    description
}

impl Blueprint {
    pub fn own(fleet: &Fleet, name: &str, pool: usize, number: u32) -> Self {
        let (pool, mut description) = (&fleet.scenario.pools[pool], usual_machine());
        description
            .capacity
            .extend(pool.capacity.iter().map(|(name, amount)| (name.clone(), ApiQuantity(amount.to_string()))));
        let zone = pool.zones.get(number as usize % pool.zones.len().max(1));
        let marks = [(OWNER_LABEL, Some(&fleet.name)), (POOL_LABEL, Some(&pool.name)), (ZONE_LABEL, zone)];
        let marks = marks
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value.filter(|it| !it.is_empty())?.clone())));
        // Workloads that were written for kwok select on the first.
        let usual = [("type", "kwok"), ("node.kubernetes.io/exclude-from-external-load-balancers", "true")];
        let usual = usual.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        let taint = Taint {
            key: KWOK_KEY.into(),
            value: Some(KWOK_VALUE.into()),
            effect: "NoSchedule".into(),
            time_added: None,
        };
        let heartbeat = HeartbeatSettings {
            labels: usual.chain(pool.labels.clone()).chain(marks).collect(),
            taints: fleet.tainted.then_some(taint).into_iter().chain(pool.taints.clone()).collect(),
            // Without one, a cloud controller would look for the machine and delete the Node.
            provider_id: Some(format!("ferrolet://{name}")),
            take_over: false,
            ..HeartbeatSettings::new(name)
        };
        Self { description, heartbeat }
    }

    pub fn is_covered_by(&self, outage: &Outage) -> bool {
        outage.covers(&self.heartbeat.name, &self.heartbeat.labels)
    }

    /// The Node keeps its size, its labels and its platform.
    pub fn adopted(name: &str, node: &api::Node) -> Self {
        let (status, labels) =
            (node.status.clone().unwrap_or_default(), node.metadata.labels.clone().unwrap_or_default());
        let (mut description, allocatable) = (usual_machine(), status.allocatable.unwrap_or_default());
        description.capacity.extend(allocatable.clone().into_iter().chain(status.capacity.unwrap_or_default()));
        let parse = |amount: &ApiQuantity| Quantity::parse(&amount.0).unwrap_or_default();
        let huge_pages = description.capacity.iter().filter(|(name, _)| name.starts_with("hugepages-"));
        let huge_pages = huge_pages.fold(Quantity::default(), |sum, (_, amount)| sum.saturating_add(parse(amount)));
        let reserved = allocatable.iter().filter_map(|(name, amount)| {
            let withheld = parse(description.capacity.get(name)?).saturating_sub(parse(amount));
            // The heartbeat takes the huge pages from the memory by itself.
            let withheld = if name == "memory" { withheld.saturating_sub(huge_pages) } else { withheld };
            (withheld.milli() > 0).then(|| (name.clone(), Reservation::Amount(withheld)))
        });
        let reserved = reserved.collect();
        let NodeSystemInfo { architecture, operating_system, .. } = status.node_info.unwrap_or_default();
        description.system.architecture = labels.get("kubernetes.io/arch").cloned().unwrap_or(architecture);
        description.system.operating_system = labels.get("kubernetes.io/os").cloned().unwrap_or(operating_system);
        Self {
            description,
            heartbeat: HeartbeatSettings { register: false, labels, reserved, ..HeartbeatSettings::new(name) },
        }
    }
}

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
            causes::script(&shared.fleet.scenario.rules, &shared.dice, pod, container, attempt)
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
