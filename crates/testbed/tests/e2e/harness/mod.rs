//! Runs the cases on one cluster: those that share the node side by side, then those that disturb it one at a time.

mod pod;
mod runtimes;
mod suite;
mod test;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use ferrolet_testbed::Agent;
use libtest_mimic::{Arguments, Completion, Trial};

pub use anyhow::{Result, ensure};
pub use ferrolet_testbed::object::*;
pub use ferrolet_testbed::{NODE, NODE_IP, NODE_PATH, eventually, until};
pub use serde_json::{Value, json};

pub use self::pod::*;
use self::suite::Suite;
pub use self::test::Test;

const AGENT_VARIABLE: &str = "FERROLET_E2E_AGENT";
/// Names a Debian package of the agent, and makes the node a guest that runs it.
const PACKAGE_VARIABLE: &str = "FERROLET_E2E_PACKAGE";
/// `containerd`, which is the default, or `builtin`.
const RUNTIME_VARIABLE: &str = "FERROLET_E2E_RUNTIME";
/// If set, leaves out the cases that tell little about the runtime.
const SAMPLE_VARIABLE: &str = "FERROLET_E2E_SAMPLE";
/// Cases mostly wait, so there can be many more of them than cores.
const CASES_AT_ONCE: usize = 12;

pub struct Case {
    path: &'static str,
    body: fn(&Test) -> Result<()>,
    alone: bool,
    slow: bool,
    stock_fails: Option<&'static str>,
}

/// The case whose body is the named function.
macro_rules! case {
    ($body:ident) => {
        Case::new(concat!(module_path!(), "::", stringify!($body)), $body)
    };
}
pub(crate) use case;

impl Case {
    pub const fn new(path: &'static str, body: fn(&Test) -> Result<()>) -> Self {
        Self { path, body, alone: false, slow: false, stock_fails: None }
    }

    /// It disturbs the node, so nothing runs beside it and the node is restored after it.
    pub const fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// It takes too long for every run, so it is skipped unless ignored cases are asked for.
    pub const fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// The stock kubelet fails it, always or at times, so it is skipped there unless ignored cases are asked for.
    pub const fn stock_fails(self, why: &'static str) -> Self {
        Self { stock_fails: Some(why), ..self }
    }

    fn name(&self) -> &'static str {
        self.path.trim_start_matches("e2e::")
    }
}

fn agent() -> Result<Option<Agent>> {
    let runtime = env::var(RUNTIME_VARIABLE).ok().map(|name| name.parse()).transpose().context(RUNTIME_VARIABLE)?;
    let agent = env::var_os(AGENT_VARIABLE).map(Agent::at).transpose().context(AGENT_VARIABLE)?;
    Ok(agent.map(|agent| agent.on(runtime.unwrap_or_default())))
}

pub fn run(areas: &[&'static [Case]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let package = env::var_os(PACKAGE_VARIABLE).map(PathBuf::from);
    let on_guest = package.is_some();
    // A crowded guest misses containerd's own time limits, and containerd then loses exits.
    arguments.test_threads.get_or_insert(if on_guest { 1 } else { CASES_AT_ONCE });
    let suite = match agent() {
        Ok(agent) => agent.map(|agent| Arc::new(Suite::new(agent, package))),
        Err(error) => {
            eprintln!("{error:#}");
            return ExitCode::FAILURE;
        }
    };
    let mut cases: Vec<_> = areas.iter().copied().flatten().collect();
    cases.retain(|case| match on_guest {
        true => crate::guest::SELECTION.iter().any(|start| case.name().starts_with(start)),
        false => !case.name().starts_with("guest::"),
    });
    cases.retain(|case| env::var_os(SAMPLE_VARIABLE).is_none() || case.is_in_sample());
    cases.sort_by_key(|case| case.alone);

    let run_ignored = arguments.ignored || arguments.include_ignored;
    let trial = |case: &'static Case| {
        let suite = suite.clone();
        let is_stock = suite.as_ref().is_some_and(|suite| suite.agent.is_stock());
        let stock_fails = case.stock_fails.filter(|_| is_stock);
        let obstacle = suite.as_ref().and_then(|suite| case.obstacle(suite.agent.runtime()));
        let trial = Trial::ignorable_test(case.name(), move || match (suite, stock_fails) {
            _ if let Some(why) = obstacle => Ok(Completion::ignored_with(format!("it {why}"))),
            (None, _) => Ok(Completion::ignored_with("run it with `cargo xtask test`")),
            (_, Some(why)) if !run_ignored => Ok(Completion::ignored_with(format!("the stock kubelet {why}"))),
            (Some(suite), _) => suite.run(case).map(|()| Completion::Completed).map_err(Into::into),
        });
        // Only flagged when that selects it: flagging it otherwise would skip it without showing the reason.
        trial.with_ignored_flag(case.slow || run_ignored && stock_fails.is_some())
    };
    let conclusion = libtest_mimic::run(&arguments, cases.into_iter().map(trial).collect());
    if let Some(suite) = suite.filter(|_| conclusion.has_failed()) {
        suite.keep_logs();
    }
    conclusion.exit_code()
}
