//! One call of one plugin.

use std::{
    io,
    process::{Output, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use crate::{
    Error, Result, Settings,
    attachment::{Attachment, INTERFACE},
    config::{Plugin, type_of},
};

/// Plugins that ask a daemon or a cloud for an address wait up to a minute and a half themselves.
const PATIENCE: Duration = Duration::from_secs(120);
const LONGEST_COMPLAINT: usize = 1000;
/// An error code of the CNI specification.
const TRY_AGAIN_LATER: u64 = 11;

/// Returns what the plugin printed, which is `Null` if that is not JSON.
pub async fn call(
    settings: &Settings,
    command: &'static str,
    attachment: &Attachment,
    plugin: &Plugin,
    previous: Option<&Value>,
) -> Result<Value> {
    let failed = |cause: String, passing| Error::Plugin { plugin: type_of(plugin).into(), command, cause, passing };
    let mut input = plugin.clone();
    input.extend(previous.map(|result| ("prevResult".to_owned(), result.clone())));
    let mut program = Command::new(settings.find(type_of(plugin)).map_err(|cause| failed(cause, false))?);
    program
        .env("CNI_COMMAND", command)
        .env("CNI_CONTAINERID", &attachment.id)
        .env("CNI_NETNS", &attachment.network)
        .env("CNI_IFNAME", INTERFACE)
        .env("CNI_ARGS", &attachment.arguments)
        .env("CNI_PATH", settings.search_path());
    let output = timeout(PATIENCE, run(program, Value::Object(input).to_string())).await;
    let output = output.map_err(|_| failed(format!("no answer in {} s", PATIENCE.as_secs()), true))?;
    let output = output.map_err(|error| failed(error.to_string(), false))?;
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if !output.status.success() {
        return Err(failed(complaint(&answer, &output), answer["code"] == TRY_AGAIN_LATER));
    }
    Ok(answer)
}

/// A plugin, which leads a process group. If it is given up, so are those that it has called: one that lived on could
/// reserve an address after the pod's network has been undone.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // There is an id only until the plugin is reaped, and so only while nobody else can have it.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

async fn run(mut program: Command, input: String) -> io::Result<Output> {
    // In a group of its own, a plugin is not cut off half way by a terminal's Ctrl-C.
    program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let Running(child) = &mut Running(program.spawn()?);
    let stdin = child.stdin.take();
    // A plugin that fails before it has read its input says why itself.
    let feed = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let (_, stdout, stderr) = tokio::join!(feed, read_all(child.stdout.take()), read_all(child.stderr.take()));
    Ok(Output { stdout: stdout?, stderr: stderr?, status: child.wait().await? })
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.ok_or(io::ErrorKind::BrokenPipe)?.read_to_end(&mut bytes).await?;
    Ok(bytes)
}

fn complaint(answer: &Value, output: &Output) -> String {
    let text = match (answer["msg"].as_str(), answer["details"].as_str()) {
        (Some(message), None | Some("")) => message.into(),
        (Some(message), Some(details)) => format!("{message}; {details}"),
        (None, _) => format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
    };
    text.chars().take(LONGEST_COMPLAINT).collect()
}
