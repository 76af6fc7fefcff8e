//! The chains that the kubelet keeps in iptables (`initNetworkUtil`).
//!
//! `KUBE-IPTABLES-HINT` tells kube-proxy and network plugins whether the host uses the legacy or the nft back end.
//! `KUBE-FIREWALL` keeps other machines away from 127.0.0.0/8, which kube-proxy's `route_localnet` would open to them.

use std::{convert::Infallible, process::Stdio, time::Duration};

use tokio::{
    process::Command,
    time::{sleep, timeout},
};

/// A firewall's reload flushes every chain, and tells nobody.
const CHECK_PERIOD: Duration = Duration::from_mins(5);
const TIME_LIMIT: Duration = Duration::from_secs(60);

const HINT: &str = "KUBE-IPTABLES-HINT";
const FIREWALL: &str = "KUBE-FIREWALL";
/// Word for word as the kubelet and kube-proxy write it, so that each finds the others' rule and adds no second one.
#[rustfmt::skip]
const BLOCK_LOCALNET: &[&str] = &[
    FIREWALL, "-m", "comment", "--comment", "block incoming localnet connections",
    "--dst", "127.0.0.0/8", "!", "--src", "127.0.0.0/8",
    "-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "DROP",
];

/// Makes the chains, and puts them back if they go. A failure is logged once for as long as it stays the same.
pub async fn keep_chains() -> Infallible {
    let (v4, v6) = (Tables("iptables"), Tables("ip6tables"));
    let mut reported = [None, None];
    loop {
        let outcomes = [v4.ensure_all().await, v6.ensure_chain("mangle", HINT).await];
        for (problem, reported) in outcomes.map(Result::err).into_iter().zip(&mut reported) {
            if let Some(error) = problem.as_ref().filter(|_| problem != *reported) {
                tracing::warn!(error, "makeIPTablesUtilChains is not applied");
            }
            *reported = problem;
        }
        sleep(CHECK_PERIOD).await;
    }
}

/// The tables of one address family, by the program that edits them.
struct Tables(&'static str);

impl Tables {
    async fn ensure_all(&self) -> Result<(), String> {
        self.ensure_chain("mangle", HINT).await?;
        self.ensure_chain("filter", FIREWALL).await?;
        self.ensure("filter", ["-C", "-I"], &["OUTPUT", "-j", FIREWALL]).await?;
        self.ensure("filter", ["-C", "-I"], &["INPUT", "-j", FIREWALL]).await?;
        self.ensure("filter", ["-C", "-A"], BLOCK_LOCALNET).await
    }

    async fn ensure_chain(&self, table: &str, chain: &str) -> Result<(), String> {
        self.ensure(table, ["-S", "-N"], &[chain]).await
    }

    /// Adds something unless a look finds it. Exit code 1 means "not there"; after any other, adding could double it.
    async fn ensure(&self, table: &str, [look, add]: [&str; 2], what: &[&str]) -> Result<(), String> {
        match self.run(table, look, what).await {
            Err((Some(1), _)) => self.run(table, add, what).await,
            looked => looked,
        }
        .map_err(|(_, cause)| format!("{} -t {table} {add} {}: {cause}", self.0, what[0]))
    }

    /// Fails with the exit code, if there is one, and the cause.
    async fn run(&self, table: &str, action: &str, what: &[&str]) -> Result<(), (Option<i32>, String)> {
        let mut command = Command::new(self.0);
        command.args(["-w", "5", "-t", table, action]).args(what).stdin(Stdio::null()).kill_on_drop(true);
        match timeout(TIME_LIMIT, command.output()).await {
            Ok(Ok(output)) if output.status.success() => Ok(()),
            Ok(Ok(output)) => Err((output.status.code(), String::from_utf8_lossy(&output.stderr).trim().to_owned())),
            Ok(Err(error)) => Err((None, error.to_string())),
            Err(_) => Err((None, format!("it did not end within {TIME_LIMIT:?}"))),
        }
    }
}
