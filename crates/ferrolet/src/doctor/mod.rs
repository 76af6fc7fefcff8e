//! `ferrolet doctor`: whether this node can be swapped to ferrolet and back. It only reads, and each rule that it applies
//! is the agent's own code.

mod host;
mod pods;
mod report;

use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use ferrolet_backend::Timestamp;
use ferrolet_certificates::Credential;
use ferrolet_config::{ConfigError, Invocation, Settings};
use ferrolet_linux::machine;
use ferrolet_node::{Client, Server};

use self::report::Report;
use crate::{kubelet::translate, output, process};

const HELP: &str = "Usage: ferrolet doctor [KUBELET FLAGS]

Says whether this node can be swapped to ferrolet, what to change if not, and what a swap back would restart.
It changes nothing. Without flags it takes those of the kubelet that is running.

Exit code: 0 safe, 2 works with the effects shown, 3 not safe, 1 the doctor could not run.";

/// A certificate that nothing renews is pointed out this long before it ends.
const EXPIRY_NOTICE: Duration = Duration::from_hours(30 * 24);

pub fn main(mut flags: Vec<OsString>) -> Result<ExitCode> {
    if flags.iter().any(|flag| flag == "--help" || flag == "-h") {
        output::print(HELP)?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(rustix::process::geteuid().is_root(), "the doctor needs root, to read the node's credentials and runtime");
    let mut report = Report::default();
    if flags.is_empty() {
        flags = running_kubelet_flags(&mut report)?;
    }
    match ferrolet_config::load(flags) {
        Ok(Invocation::Print(_)) => bail!("these flags do not start a node"),
        Ok(Invocation::Run { settings, warnings }) => {
            warnings.iter().for_each(|warning| report.caution(warning, "Make sure that the node can do without it."));
            process::block_on(async {
                examine(&settings, &mut report).await;
                Ok(())
            })?;
        }
        Err(ConfigError::Refused(refusals)) => {
            refusals.iter().for_each(|refusal| report.danger(refusal, "Go back to the default, and run this again."));
        }
        Err(error) => report.danger(error, "Correct it, and run this again."),
    }
    output::print(&report.to_string())?;
    Ok((report.verdict() as u8).into())
}

async fn examine(settings: &Settings, report: &mut Report) {
    const CORRECT: &str = "Correct the configuration; ferrolet would not start.";
    let name = settings.node.hostname_override.clone().unwrap_or_else(machine::host_name);
    report.fact(format_args!("Node:        {name}"));
    report.require(translate::node(settings, &name), CORRECT);
    if let Some(server) = report.require(translate::server(settings, &name), CORRECT) {
        report.require(Server::check(server).await, CORRECT);
    }
    let admission = host::examine(settings, report);
    let client = credentials(settings, &name, report).await;
    pods::examine(settings, &name, client, admission, report).await;
}

async fn credentials(settings: &Settings, name: &str, report: &mut Report) -> Option<Client> {
    const RENEW: &str = "Renew the certificate, or set rotateCertificates.";
    let given = translate::credentials(settings, name)?;
    let (credential, client) =
        report.require(ferrolet_certificates::inspect(&given).await, "Give the node a working kubeconfig.")?;
    match credential {
        Credential::Certificate { expires } if expires < Timestamp::now() => {
            report.danger(format_args!("the client certificate expired at {expires}"), "Join the node again.");
        }
        Credential::Certificate { expires } if !given.rotate && expires < Timestamp::now() + EXPIRY_NOTICE => {
            report.caution(format_args!("the client certificate expires at {expires}"), RENEW);
        }
        Credential::Certificate { .. } | Credential::Other => {}
        Credential::Requested => report.caution(
            "the node has no client certificate, so its pods in the API were not examined",
            "ferrolet requests one; make sure that the request will be approved.",
        ),
    }
    client
}

/// The flags of the one kubelet, stock or ours, that is running in this mount namespace.
fn running_kubelet_flags(report: &mut Report) -> Result<Vec<OsString>> {
    let namespace = |process: &Path| fs::read_link(process.join("ns/mnt")).ok();
    let own_namespace = namespace(Path::new("/proc/self"));
    let processes = fs::read_dir("/proc").context("cannot list /proc")?.flatten().map(|entry| entry.path());
    let kubelets = processes.filter_map(|process| {
        let line = fs::read(process.join("cmdline")).ok()?;
        let mut words = line.strip_suffix(b"\0")?.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into()));
        let (program, flags) = (words.next()?, words.collect::<Vec<_>>());
        let is_named = ["kubelet", "ferrolet"].iter().any(|name| Path::new(&program).ends_with(name));
        let is_kubelet = is_named && flags.first()?.as_encoded_bytes().starts_with(b"-");
        (is_kubelet && namespace(&process) == own_namespace).then_some((process, flags))
    });
    match <[_; 1]>::try_from(kubelets.collect::<Vec<_>>()) {
        Ok([(process, flags)]) => {
            report.fact(format_args!("Flags:       from {}/cmdline", process.display()));
            std::env::set_current_dir(process.join("cwd")).context("cannot enter the kubelet's directory")?;
            Ok(flags)
        }
        Err(found) => bail!("{} kubelets are running, so give the flags to examine", found.len()),
    }
}
