//! Which nodes the fleet runs: those of its pools unless another has the name, and the fake ones that it adopts.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use ferrolet_api::{Change, Error, path};
use ferrolet_backend::{OrEmpty, api::Node};
use ferrolet_sim::SimRuntime;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tracing::warn;

use crate::{
    FleetError,
    blueprint::{Blueprint, KWOK_KEY, KWOK_VALUE, OWNER_LABEL},
    board::News,
    census::Standing,
    commons::Commons,
    member::Member,
    sighting::{Sighting, Stage},
};

const REMOVALS_AT_ONCE: usize = 32;

pub struct Roster {
    commons: Arc<Commons>,
    /// Each name that the pools give, with its pool and its number there.
    planned: HashMap<String, (usize, u32)>,
    members: HashMap<String, (Role, Member)>,
    /// The members that the API server does not show as Ready.
    unready: HashSet<String>,
    /// Nodes that the fleet was asked for and may not have.
    left_alone: HashSet<String>,
    listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Own,
    Adopted,
}

impl Roster {
    pub fn new(commons: Arc<Commons>) -> Self {
        warn_of_aimless_outages(&commons);
        let planned = planned(&commons).collect();
        let (members, unready, left_alone) = Default::default();
        Self { commons, planned, members, unready, left_alone, listed: false }
    }

    /// A node is judged before it can hear of its Node, so it never acts on one that is not its own.
    pub fn hear(&mut self, change: Change<Sighting>) {
        for news in self.commons.boards.nodes.news(change) {
            match &news {
                News::Gone(gone) => self.judge(&gone.node, None),
                News::Here(here) => match serde_json::from_slice(&here.json) {
                    Ok(node) => self.judge(&here.node, Some((&node, here.stage))),
                    Err(error) => {
                        warn!(node = here.node, %error, "cannot read a Node");
                        self.judge(&here.node, Some((&Node::default(), here.stage)));
                    }
                },
            }
            self.commons.boards.nodes.post(&news, None);
        }
        if !std::mem::replace(&mut self.listed, true) {
            let absent = |name: &String| !self.members.contains_key(name) && !self.left_alone.contains(name);
            let absent: Vec<_> = planned(&self.commons).map(|(name, _)| name).filter(absent).collect();
            absent.iter().for_each(|name| self.judge(name, None));
        }
    }

    fn judge(&mut self, name: &str, present: Option<(&Node, Stage)>) {
        let (node, place) = (present.map(|(node, _)| node), self.planned.get(name).copied());
        let role = match node {
            _ if place.is_some() && node.is_none_or(|node| owner(node) == Some(&self.commons.fleet.name)) => {
                Some(Role::Own)
            }
            Some(node) if self.adopts(node) && is_fake(node) => Some(Role::Adopted),
            _ => None,
        };
        let chosen = |node| self.adopts(node) && self.commons.fleet.adopt.iter().any(|selector| !selector.is_empty());
        if role.is_some() || !(place.is_some() || node.is_some_and(chosen)) {
            self.left_alone.remove(name);
        } else if self.left_alone.insert(name.to_owned()) {
            match place {
                Some(_) => warn!(node = name, "this Node is not the fleet's, and is left alone; see --name"),
                None => {
                    warn!(node = name, "not adopting a Node without the annotation or taint {KWOK_KEY}={KWOK_VALUE}")
                }
            }
        }

        if self.members.get(name).map(|(role, _)| *role) != role {
            self.members.remove(name);
            [&self.commons.boards.nodes, &self.commons.boards.pods].into_iter().for_each(|board| board.vacate(name));
            let blueprint = match role {
                Some(Role::Own) => place.map(|(pool, number)| Blueprint::own(&self.commons.fleet, name, pool, number)),
                Some(Role::Adopted) => node.map(|node| Blueprint::adopted(name, node)),
                None => None,
            };
            let member = blueprint.map(|blueprint| Member::start(&self.commons, blueprint));
            self.members.extend(role.zip(member).map(|member| (name.to_owned(), member)));
        }
        if role.is_some() && present.is_none_or(|(_, stage)| stage != Stage::Ready) {
            self.unready.insert(name.to_owned());
        } else {
            self.unready.remove(name);
        }
    }

    fn adopts(&self, node: &Node) -> bool {
        let selector = self.commons.fleet.adopt.as_ref();
        owner(node).is_none() && selector.is_some_and(|selector| selector.selects(node.metadata.labels.as_ref()))
    }

    pub fn machine(&self, name: &str) -> Option<&SimRuntime> {
        self.members.get(name).map(|(_, member)| &member.machine)
    }

    pub fn is_ready(&self) -> bool {
        !self.members.is_empty() && self.unready.is_empty()
    }

    pub fn standing(&self) -> Standing {
        let mut pods = [0; 4];
        self.members.keys().for_each(|name| self.commons.boards.pods.stages(name, |stage| pods[stage as usize] += 1));
        Standing {
            nodes: self.members.len(),
            adopted: self.members.values().filter(|(role, _)| *role == Role::Adopted).count(),
            ready_nodes: self.members.len() - self.unready.len(),
            left_alone: self.left_alone.len(),
            pods,
        }
    }

    /// Stops every node, and removes the fleet's own unless they are to be kept. Says how many it removed.
    pub async fn disband(mut self, progress: &(dyn Fn(&str) + Sync)) -> Result<usize, FleetError> {
        // A Node whose creation was cut short could turn up after the list below.
        self.commons.gate.close().await;
        self.members.clear();
        if self.commons.fleet.keep || self.planned.is_empty() {
            return Ok(0);
        }
        progress("removing the fleet's nodes");
        let selector = format!("{OWNER_LABEL}={}", self.commons.fleet.name);
        self.remove(&selector).await.map_err(|source| FleetError::Removal { selector, source })
    }

    async fn remove(&self, selector: &str) -> Result<usize, Error> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Item>,
        }
        /// Thousands of whole Nodes would take more memory than the fleet did.
        #[derive(Deserialize)]
        struct Item {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        struct Identity {
            name: String,
            uid: String,
            #[serde(default)]
            labels: BTreeMap<String, String>,
        }
        let (client, fleet) = (&self.commons.client, &self.commons.fleet.name);
        let List { items } =
            client.get(&format!("{}?labelSelector={selector}", path::core_collection("nodes", None))).await?;
        let own = items.into_iter().map(|item| item.metadata).filter(|it| it.labels.get(OWNER_LABEL) == Some(fleet));
        let remove = async |Identity { name, uid, .. }: Identity| match client
            .delete(&path::core("nodes", None, &name), None, Some(&uid))
            .await
        {
            Err(error) if error.is_not_found() || error.is_conflict() => Ok(0),
            outcome => outcome.map(|()| 1),
        };
        let own: Vec<_> = own.filter(|it| self.planned.contains_key(&it.name)).map(remove).collect();
        stream::iter(own).buffer_unordered(REMOVALS_AT_ONCE).collect::<Vec<_>>().await.into_iter().sum()
    }
}

fn planned(commons: &Commons) -> impl Iterator<Item = (String, (usize, u32))> {
    let fleet = &commons.fleet;
    fleet.scenario.pools.iter().enumerate().flat_map(|(index, pool)| {
        let prefix = if pool.name.is_empty() { fleet.name.clone() } else { format!("{}-{}", fleet.name, pool.name) };
        (0..pool.nodes).map(move |number| (format!("{prefix}-{number}"), (index, number)))
    })
}

/// Which nodes will be adopted is not known, so with adoption any outage may have its aim.
fn warn_of_aimless_outages(commons: &Commons) {
    let fleet = &commons.fleet;
    for (index, outage) in fleet.scenario.outages.iter().enumerate().filter(|_| fleet.adopt.is_none()) {
        let mut nodes = planned(commons).map(|(name, (pool, number))| Blueprint::own(fleet, &name, pool, number));
        if !nodes.any(|node| node.is_covered_by(outage)) {
            warn!("the scenario's outages[{index}] matches none of the fleet's nodes");
        }
    }
}

fn owner(node: &Node) -> Option<&String> {
    node.metadata.labels.as_ref()?.get(OWNER_LABEL)
}

/// A selector that is too wide must not cost a real machine its Node.
fn is_fake(node: &Node) -> bool {
    let annotation = node.metadata.annotations.as_ref().and_then(|annotations| annotations.get(KWOK_KEY));
    let taints = node.spec.iter().flat_map(|spec| spec.taints.or_empty()).filter(|taint| taint.key == KWOK_KEY);
    taints.filter_map(|taint| taint.value.as_ref()).chain(annotation).any(|value| value == KWOK_VALUE)
}
