//! When a node is away.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_formats::GoDuration;
use serde::Deserialize;

use crate::{
    dice::Dice,
    scenario::{POOL_LABEL, ZONE_LABEL},
    selector::{Pattern, Selector},
};

/// Below this, finding a node's next turn would take long.
const LEAST_SHARE: f64 = 0.001;

/// An entry of a scenario's `outages`.
#[derive(Debug, Clone, Deserialize)]
pub struct Outage {
    /// Since the fleet's start.
    at: GoDuration,
    lasts: Option<GoDuration>,
    every: Option<GoDuration>,
    #[serde(default)]
    kind: Kind,
    #[serde(default)]
    node: Pattern,
    pub pool: Option<String>,
    zone: Option<String>,
    #[serde(default)]
    labels: Selector,
    /// The chance that a node that matches is struck, each time.
    share: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    /// The node falls silent, and its containers run on.
    #[default]
    Partition,
    /// Its containers die too.
    Reboot,
}

/// One time away, since the fleet's start.
#[derive(Debug, Clone, Copy)]
pub struct Spell {
    pub from: Duration,
    pub until: Duration,
    pub kind: Kind,
}

impl Outage {
    /// A field with a value that makes no sense, and why.
    pub fn fault(&self) -> Option<(&'static str, &'static str)> {
        let repeats_too_soon = |every: GoDuration| self.lasts.is_none_or(|lasts| every.0 <= lasts.0);
        if self.lasts.is_some_and(|lasts| lasts.0 < Duration::from_secs(1)) {
            Some(("lasts", "it must be at least 1s"))
        } else if self.every.is_some_and(repeats_too_soon) {
            Some(("every", "it must be longer than `lasts`"))
        } else if self.share.is_some_and(|share| !(LEAST_SHARE..=1.0).contains(&share)) {
            Some(("share", "it must be from 0.001 to 1"))
        } else {
            None
        }
    }

    pub fn covers(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        let has = |key, wanted: &Option<String>| wanted.is_none() || labels.get(key) == wanted.as_ref();
        self.node.matches(name)
            && has(POOL_LABEL, &self.pool)
            && has(ZONE_LABEL, &self.zone)
            && self.labels.selects(Some(labels))
    }

    /// The first spell that is not over at `now`. `about` tells this node and outage from the others.
    pub fn next(&self, now: Duration, dice: &Dice, about: &str) -> Option<Spell> {
        let (every, lasts) = (self.every.map_or(Duration::MAX, |it| it.0), self.lasts.map_or(Duration::MAX, |it| it.0));
        let first = u32::try_from(now.saturating_sub(self.at.0).as_millis() / every.as_millis()).ok()?;
        let rounds =
            (first..=u32::MAX).map_while(|round| Some((round, self.at.0.checked_add(every.checked_mul(round)?)?)));
        rounds
            .take_while(|(round, _)| *round == 0 || self.every.is_some())
            .filter(|(round, _)| self.share.is_none_or(|share| dice.roll(&format!("{about}/{round}")) < share))
            .map(|(_, from)| Spell { from, until: from.saturating_add(lasts), kind: self.kind })
            .find(|spell| now < spell.until)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spells() {
        let (once, again) = (json!({"at": "10s", "lasts": "5s"}), json!({"at": "10s", "lasts": "5s", "every": "1m"}));
        for (outage, now, expected) in [
            (&once, 0, Some((10, 15))),
            (&once, 12, Some((10, 15))),
            (&once, 15, None),
            (&json!({"at": "0s"}), 99, Some((0, u64::MAX))),
            (&again, 15, Some((70, 75))),
            (&again, 134, Some((130, 135))),
        ] {
            let next = Outage::deserialize(outage).unwrap().next(Duration::from_secs(now), &Dice::new(0), "");
            assert_eq!(next.map(|it| (it.from.as_secs(), it.until.as_secs())), expected, "{outage} at {now}");
        }
        let some = Outage::deserialize(json!({"at": "1s", "share": 0.2})).unwrap();
        let struck = (0..500).filter(|node| some.next(Duration::ZERO, &Dice::new(0), &node.to_string()).is_some());
        assert!((70..130).contains(&struck.count()));
    }
}
