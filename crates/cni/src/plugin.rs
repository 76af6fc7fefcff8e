//! One call of one plugin.

use std::{
    io,
    process::{Output, Stdio},
    time::Duration,
};

use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

use crate::{
    Error, Result, Settings,
    attachment::{Attachment, INTERFACE},
    config::{Plugin, type_of},
};

/// Plugins that ask a daemon or a cloud for an address wait up to a minute and a half themselves.
const PATIENCE: Duration = Duration::from_secs(120);
const LONGEST_COMPLAINT: usize = 1000;

/// Returns what the plugin printed, which is `Null` if that is not JSON.
pub async fn call(
    settings: &Settings,
    command: &'static str,
    attachment: &Attachment,
    plugin: &Plugin,
    previous: Option<&Value>,
) -> Result<Value> {
    let failed = |cause: String| Error::Plugin { plugin: type_of(plugin).into(), command, cause };
    let mut input = plugin.clone();
    input.extend(previous.map(|result| ("prevResult".to_owned(), result.clone())));
    let mut program = Command::new(settings.find(type_of(plugin)).map_err(failed)?);
    program
        .env("CNI_COMMAND", command)
        .env("CNI_CONTAINERID", &attachment.id)
        .env("CNI_NETNS", &attachment.network)
        .env("CNI_IFNAME", INTERFACE)
        .env("CNI_ARGS", &attachment.arguments)
        .env("CNI_PATH", settings.search_path());
    let output = timeout(PATIENCE, run(program, Value::Object(input).to_string())).await;
    let output = output.map_err(|_| failed(format!("no answer in {} s", PATIENCE.as_secs())))?;
    let output = output.map_err(|error| failed(error.to_string()))?;
    let answer = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if output.status.success() { Ok(answer) } else { Err(failed(complaint(&answer, &output))) }
}

async fn run(mut program: Command, input: String) -> io::Result<Output> {
    // In a group of its own, a plugin is not cut off half way by a terminal's Ctrl-C.
    program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
    let mut child = program.spawn()?;
    let stdin = child.stdin.take();
    // A plugin that fails before it has read its input says why itself.
    let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    tokio::join!(feed, child.wait_with_output()).1
}

fn complaint(answer: &Value, output: &Output) -> String {
    let text = match (answer["msg"].as_str(), answer["details"].as_str()) {
        (Some(message), None | Some("")) => message.into(),
        (Some(message), Some(details)) => format!("{message}; {details}"),
        (None, _) => format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
    };
    text.chars().take(LONGEST_COMPLAINT).collect()
}
