//! The iptables rules that let a run's pods out. Functions block, briefly.

use std::{
    fs,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use ferrolet_node::storage::{During, if_present};

use super::slot::Slot;

/// The `portmap` plugin makes these chains on first use, and never removes them.
const PORT_CHAINS: &str = "CNI-HOSTPORT-";
/// Says that no one had made those chains before a run did. It goes with them at a reboot.
const OWN_PORT_CHAINS: &str = "/run/ferrolet-run.chains";
/// In a slot's directory, says that it may have rules.
const HAS_RULES: &str = "firewall";

pub fn is_installed() -> bool {
    Command::new("iptables-restore").arg("--version").output().is_ok()
}

/// Masquerades what leaves `subnet`, and lets it and its answers past a `FORWARD` chain that drops, as Docker's does.
/// Nothing else gets in but through a host port.
pub fn open(slot: &Slot, subnet: &str, has_host_ports: bool) -> Result<()> {
    let note = |path: &Path| fs::write(path, "").during("create", path);
    if has_host_ports && !saved("nat")?.contains(PORT_CHAINS) {
        note(Path::new(OWN_PORT_CHAINS))?;
    }
    note(&slot.directory().join(HAS_RULES))?;
    let tag = format!("-m comment --comment {}", slot.name());
    apply("nat", &format!("-A POSTROUTING -s {subnet} ! -d {subnet} {tag} -j MASQUERADE\n"))?;
    let rules = [
        format!("-I FORWARD -s {subnet} {tag} -j ACCEPT\n"),
        format!("-I FORWARD -d {subnet} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT {tag} -j ACCEPT\n"),
        format!("-A FORWARD -d {subnet} {tag} -j DROP\n"),
    ];
    apply("filter", &rules.concat())
}

/// Removes a slot's rules.
pub fn close(slot: &Slot) -> Result<()> {
    let note = slot.directory().join(HAS_RULES);
    if !note.exists() {
        return Ok(());
    }
    for table in ["nat", "filter"] {
        let is_tagged = |rule: &str| rule.split(' ').any(|word| word.trim_matches('"') == slot.name());
        apply(table, &deletions(&saved(table)?, is_tagged))?;
    }
    Ok(fs::remove_file(&note).during("remove", &note)?)
}

/// Removes the chains for host ports, if a run made them and no one else's port is in them by now.
pub fn remove_port_chains() -> Result<()> {
    let note = Path::new(OWN_PORT_CHAINS);
    if if_present(fs::remove_file(note)).during("remove", note)?.is_none() {
        return Ok(());
    }
    let rules = saved("nat")?;
    if rules.contains(&format!("-A {PORT_CHAINS}DNAT")) {
        return Ok(());
    }
    let chains = rules.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: String =
        chains.filter(|name| name.starts_with(PORT_CHAINS)).map(|name| format!("-X {name}\n")).collect();
    apply("nat", &(deletions(&rules, |rule| rule.contains(PORT_CHAINS)) + &chains))
}

fn deletions(saved: &str, chosen: impl Fn(&str) -> bool) -> String {
    let rules = saved.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| chosen(rule));
    rules.map(|rule| format!("-D {rule}\n")).collect()
}

fn saved(table: &str) -> Result<String> {
    call("iptables-save", &["--table", table], "")
}

fn apply(table: &str, changes: &str) -> Result<()> {
    call("iptables-restore", &["--wait", "--noflush"], &format!("*{table}\n{changes}COMMIT\n")).map(drop)
}

fn call(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let run = || -> io::Result<_> {
        let mut command = Command::new(program);
        // In a group of its own, it is not cut off by a second Ctrl-C.
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn()?;
        // A program that does not read its input says why itself.
        child.stdin.take().and_then(|mut stdin| stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output()
    };
    let output = run().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
