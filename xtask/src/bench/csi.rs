//! How long a pod with a CSI volume takes to start, with a driver and an attacher that take no time.

use std::time::{Duration, Instant};

use anyhow::Result;
use ferrolet_testbed::csi::{ATTACHMENTS, CsiDriver};
use ferrolet_testbed::object::{SLEEP, container, ready};
use serde_json::json;

use super::run::Run;
use crate::cargo;

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    let program = cargo::build_program("csi-stand-in", &["--package=ferrolet-csi-stand-in"])?;
    for (name, attaches) in [("csi-start", false), ("csi-start-attached", true)] {
        let spec = json!({"attachRequired": attaches});
        CsiDriver::start(&run.cluster, &program, name, &format!("/run/{name}"), spec, &["STAGE_UNSTAGE_VOLUME"])?;
        run.record_median(name, samples, |run, n| start(run, &CsiDriver::named(&run.cluster, name), attaches, n))?;
    }
    Ok(())
}

fn start(run: &Run, driver: &CsiDriver<'_>, attaches: bool, sample: u32) -> Result<Duration> {
    let name = format!("{}-{sample}", driver.name());
    driver.provision("default", &name, json!({}))?;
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
