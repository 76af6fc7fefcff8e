//! The provider with real processes. Under root, every test runs again as a user without privileges.
#![expect(clippy::unwrap_used, reason = "helpers of tests fail by panicking")]

mod isolation;
mod lifecycle;
mod node;
mod streams;

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
    time::Duration,
};

use libtest_mimic::{Arguments, Failed, Trial};

const NOBODY: u32 = 65534;
/// Set in a run of this program that another run started.
const INNER: &str = "FERROLET_TEST_INNER";

macro_rules! trials {
    ($($module:ident::{$($test:ident),* $(,)?}),* $(,)?) => {
        vec![$($(Trial::test(concat!(stringify!($module), "::", stringify!($test)), || run($module::$test()))),*),*]
    };
}

fn main() -> ExitCode {
    if let Some(code) = ferrolet_process::helper_main() {
        return code;
    }
    let mut trials = trials![
        lifecycle::{
            a_run_reports_its_code_output_and_message,
            a_missing_command_is_a_start_error,
            a_stop_is_graceful_then_forceful_and_takes_all_descendants,
            a_new_agent_adopts_what_runs_and_what_ended,
            containers_outlive_the_supervisor,
            damaged_and_newer_state_is_recognised,
            a_log_is_capped,
            the_contract_is_kept,
            each_of_many_short_runs_keeps_its_code_and_output,
            stats_cover_all_processes_of_a_container,
        },
        streams::{
            exec_carries_streams_and_the_code,
            exec_has_a_terminal_that_follows_the_window,
            a_probe_is_killed_at_its_limit,
            attach_feeds_input_once,
            a_terminal_outlives_the_supervisor,
            a_port_is_forwarded,
        },
        isolation::{
            volumes_appear_at_their_paths_and_the_host_is_unchanged,
            credentials_stay_hidden_when_they_are_replaced,
            pods_see_nothing_of_each_other,
        },
    ];
    let without_namespaces = "without_namespaces";
    if env::var(INNER).is_ok_and(|inner| inner == without_namespaces) {
        trials = trials![isolation::{a_host_without_namespaces_needs_consent}];
    } else if rustix::process::geteuid().is_root() {
        trials.push(Trial::test("all_without_root", || {
            again(Command::new("/proc/self/exe").uid(NOBODY).gid(NOBODY), "")
        }));
    } else {
        // The limit is that of the new user namespace alone. This program comes as the input, since its path may be
        // closed to this user.
        let script = "echo 0 > /proc/sys/user/max_mnt_namespaces && exec /proc/self/fd/0";
        trials.push(Trial::test(without_namespaces, move || {
            let mut unshare = Command::new("unshare");
            unshare.args(["--map-current-user", "--keep-caps", "sh", "-c", script]);
            again(unshare.stdin(std::fs::File::open("/proc/self/exe")?), without_namespaces)
        }));
    }
    // A process that one test is starting would for a moment hold the lock that another has just dropped.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code()
}

fn run(test: impl Future<Output = ()>) -> Result<(), Failed> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await })?)
}

fn again(command: &mut Command, inner: &str) -> Result<(), Failed> {
    let output = command.env(INNER, inner).env("PATH", "/usr/bin:/bin").current_dir("/").output()?;
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if output.status.success() { Ok(()) } else { Err(report.into()) }
}
