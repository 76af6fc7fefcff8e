//! How long an image takes to pull and unpack, by the agent's own account.

use std::time::Duration;

use anyhow::{Context, Result};
use ferrolet_testbed::images::REGISTRY;
use ferrolet_testbed::object::{SLEEP, container, ready, text};
use ferrolet_testbed::{LargeImage, PATIENCE, until_within};
use serde_json::json;

use super::run::{NAMESPACE, Run};

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    let image = LargeImage::build(&run.cluster)?;
    run.record_times("Pull an image of 100 MiB", samples, |run, sample| {
        let (name, reference) = (format!("pull-{sample}"), format!("{REGISTRY}/large:{sample}"));
        image.push(&run.cluster, &reference)?;
        // What the last sample wrote must not slow this one.
        run.cluster.run(&mut run.cluster.command("sync"))?;
        run.time_pod(&name, json!({"containers": [container("main", SLEEP, json!({"image": reference}))]}), ready)?;

        let events = format!("{NAMESPACE}/events?fieldSelector=involvedObject.name={name},reason=Pulled");
        until_within("the pull's event", PATIENCE, || Ok(!run.cluster.api().list(&events)?.is_empty()))?;
        let message = text(&run.cluster.api().list(&events)?[0]["message"]).to_owned();
        time_in(&message).with_context(|| format!("{message:?} gives no time under a minute"))
    })
}

/// Reads `Successfully pulled image "a" in 1.2s (…`.
fn time_in(message: &str) -> Option<Duration> {
    let (time, _) = message.split_once("\" in ")?.1.split_once("s ")?;
    let (number, unit) = time.strip_suffix('m').map_or((time, 1.0), |number| (number, 0.001));
    Some(Duration::from_secs_f64(number.parse::<f64>().ok()? * unit))
}
