//! Probes and hooks that the runtime carries out.

use std::time::Duration;

use ferrolet_backend::{Error, OrEmpty, ProbeKind, Result, RunOutcome, api::Probe};
use ferrolet_formats::{GoDuration, go_quote};
use ferrolet_resolve::{Budget, expand};

use crate::{Fault, MAX_OUTPUT, Target};

/// How long after a probe's own time limit the runtime must have answered.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn probe(target: &Target<'_>, command: &[String], limit: Duration) -> Result<(), Fault> {
    let command = expanded(target, command)?;
    match answer(target.runtime.run(target.id, &command, Some(limit)), limit).await? {
        RunOutcome::Exited { code: 0, .. } => Ok(()),
        RunOutcome::Exited { output, .. } => Err(Fault::Container(text(&output))),
        RunOutcome::TimedOut => {
            let command = go_quote(&command.join(" "));
            Err(Fault::Container(format!("command timed out: {command} timed out after {}", GoDuration(limit))))
        }
    }
}

pub(crate) async fn delegate(
    target: &Target<'_>,
    kind: ProbeKind,
    probe: &Probe,
    limit: Duration,
) -> Result<(), Fault> {
    let passed = answer(target.runtime.probe(target.id, kind, probe), limit).await?;
    passed.then_some(()).ok_or_else(|| Fault::Container("the runtime reports a failure".into()))
}

pub(crate) async fn hook(target: &Target<'_>, command: &[String]) -> Result<()> {
    let ending = match target.runtime.run(target.id, command, None).await? {
        RunOutcome::Exited { code: 0, .. } => return Ok(()),
        RunOutcome::Exited { code, output } => format!("exited with {code}: {}", text(&output)),
        RunOutcome::TimedOut => "timed out".into(),
    };
    Err(Error::failed(format!("command '{}' {ending}", command.join(" "))))
}

async fn answer<T>(call: impl Future<Output = Result<T>>, limit: Duration) -> Result<T, Fault> {
    let answer = tokio::time::timeout(limit + RUNTIME_PATIENCE, call).await;
    answer
        .map_err(|_| Fault::Node("the runtime did not answer".into()))?
        .map_err(|error| Fault::Node(error.to_string()))
}

/// Only values that the pod spells out count; one from `valueFrom` is empty (`ExpandContainerCommandOnlyStatic`).
fn expanded(target: &Target<'_>, command: &[String]) -> Result<Vec<String>, Fault> {
    let mut lookup = |name: &str| {
        let variable = target.container.env.or_empty().iter().rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default().as_bytes())
    };
    let budget = &mut Budget::default();
    let words =
        command.iter().map(|word| Ok(String::from_utf8_lossy(&expand(word, &mut lookup, budget)?).into_owned()));
    words.collect::<Result<_, ferrolet_resolve::TooLong>>().map_err(|error| Fault::Node(error.to_string()))
}

fn text(output: &[u8]) -> String {
    String::from_utf8_lossy(&output[..output.len().min(MAX_OUTPUT)]).into_owned()
}
