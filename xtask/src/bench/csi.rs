//! How long a pod with a CSI volume takes to start, with a driver and an attacher that take no time.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrolet_testbed::csi::{ATTACHMENTS, CsiDriver};
use ferrolet_testbed::object::{SLEEP, container, ready};
use serde_json::json;

use super::run::Run;
use crate::cargo;

/// Each one's name, and whether its volumes must be attached.
const DRIVERS: [(&str, bool); 2] = [("csi-start", false), ("csi-start-attached", true)];

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    let program = cargo::build_program("csi-stand-in", &["--package=ferrolet-csi-stand-in"])?;
    for (name, attaches) in DRIVERS {
        let spec = json!({"attachRequired": attaches});
        CsiDriver::start(&run.cluster, &program, name, &format!("/run/{name}"), spec, &["STAGE_UNSTAGE_VOLUME"])?;
    }
    // A claim can wait half a minute for the controller, so they all wait together.
    let cluster = &run.cluster;
    let provision = |name, n| CsiDriver::named(cluster, name).provision("default", &format!("{name}-{n}"), json!({}));
    thread::scope(|scope| {
        let claims = DRIVERS.into_iter().flat_map(|(name, _)| (0..samples).map(move |n| (name, n)));
        let waits: Vec<_> = claims.map(|(name, n)| scope.spawn(move || provision(name, n))).collect();
        waits.into_iter().try_for_each(|wait| wait.join().ok().context("a thread panicked")?)
    })?;
    for (name, attaches) in DRIVERS {
        let row = if attaches { "Start a pod with a CSI volume to attach" } else { "Start a pod with a CSI volume" };
        run.record_times(row, samples, |run, n| start(run, &CsiDriver::named(&run.cluster, name), attaches, n))?;
    }
    Ok(())
}

fn start(run: &Run, driver: &CsiDriver<'_>, attaches: bool, sample: u32) -> Result<Duration> {
    let name = format!("{}-{sample}", driver.name());
    let attachments = run.cluster.api().watch(ATTACHMENTS)?;
    let main = container("main", SLEEP, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}));
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": name}});

    let began = Instant::now();
    run.create_pod(&name, json!({"containers": [main], "volumes": [volume]}))?;
    if attaches {
        attachments.first(&driver.attachment(&name), |_| true)?;
        driver.attach(&name)?;
    }
    Ok(run.pods.first(&name, ready)?.at - began)
}
