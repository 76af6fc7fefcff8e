//! Slices as transient units, made as the kubelet makes them so that either agent can take over the other's.

use zbus::{Message, OwnedObjectPath, Variant};

use crate::bus::{Bus, Error, MANAGER, Signals, attempt};

/// A setting of a unit, by its name on the bus.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Property {
    /// A switch that is turned on, such as `MemoryAccounting`.
    On(&'static str),
    /// An amount, such as `MemoryMax`. `None` is infinity.
    Amount(&'static str, Option<u64>),
}

/// The slices of the system's service manager. Each is named as a unit, such as `kubepods-burstable.slice`.
#[derive(Debug, Default)]
pub struct Slices(Bus);

impl Slices {
    /// Makes a slice and waits for its cgroup. One that exists is given the properties.
    pub async fn start(&self, name: &str, properties: &[Property]) -> Result<(), Error> {
        let start = async {
            let mut initial = encode(properties);
            initial.push(("Description", "Kubernetes pods".into()));
            match self.start_unit(name, initial).await {
                Err(error) if is(&error, "UnitExists") => self.set_properties(name, properties).await,
                outcome => outcome,
            }
        };
        attempt(format!("start {name}"), start).await
    }

    /// Moves a process to a new scope in `slice`. The scope lasts while it has any process.
    pub async fn start_scope(&self, name: &str, slice: &str, pid: u32) -> Result<(), Error> {
        let initial = vec![("Slice", slice.into()), ("PIDs", vec![pid].into())];
        attempt(format!("start {name}"), self.start_unit(name, initial)).await
    }

    /// Changes a slice's properties until the next boot.
    pub async fn set(&self, name: &str, properties: &[Property]) -> Result<(), Error> {
        attempt(format!("set the limits of {name}"), self.set_properties(name, properties)).await
    }

    /// Stops a slice, if it exists, and all that runs in it.
    pub async fn stop(&self, name: &str) -> Result<(), Error> {
        let stop = async {
            let ends = self.job_ends(name).await?;
            match self.0.call(MANAGER, "StopUnit", &(name, "replace")).await {
                Err(error) if is(&error, "NoSuchUnit") => Ok(()),
                reply => finish(&reply?, ends).await,
            }
        };
        attempt(format!("stop {name}"), stop).await
    }

    async fn start_unit(&self, name: &str, mut initial: Vec<(&str, Variant<'_>)>) -> zbus::Result<()> {
        // The default dependencies would stop the unit first thing in a shutdown, before pods have had their time.
        initial.push(("DefaultDependencies", false.into()));
        let auxiliary: Vec<(&str, Vec<(&str, Variant)>)> = Vec::new();
        let ends = self.job_ends(name).await?;
        finish(&self.0.call(MANAGER, "StartTransientUnit", &(name, "replace", initial, auxiliary)).await?, ends).await
    }

    async fn set_properties(&self, name: &str, properties: &[Property]) -> zbus::Result<()> {
        self.0.call(MANAGER, "SetUnitProperties", &(name, true, encode(properties))).await.map(drop)
    }

    async fn job_ends(&self, unit: &str) -> zbus::Result<Signals> {
        self.0.listen(MANAGER, "JobRemoved", Some((2, unit))).await
    }
}

/// Waits for the job that `reply` names.
async fn finish(reply: &Message, mut ends: Signals) -> zbus::Result<()> {
    let job: OwnedObjectPath = reply.body().deserialize()?;
    loop {
        let (_, ended, _, result): (u32, OwnedObjectPath, String, String) = ends.next().await?.body().deserialize()?;
        match result.as_str() {
            _ if ended != job => {}
            "done" => return Ok(()),
            other => return Err(zbus::Error::Failure(format!("the job ended as {other:?}"))),
        }
    }
}

fn encode(properties: &[Property]) -> Vec<(&'static str, Variant<'static>)> {
    let pair = |property: &Property| match *property {
        Property::On(name) => (name, true.into()),
        Property::Amount(name, amount) => (name, amount.unwrap_or(u64::MAX).into()),
    };
    properties.iter().map(pair).collect()
}

fn is(error: &zbus::Error, name: &str) -> bool {
    matches!(error, zbus::Error::MethodError(full, ..) if full.strip_prefix("org.freedesktop.systemd1.") == Some(name))
}
