//! The `ferrolet` program. Without a subcommand it is a kubelet.

mod containers;
mod doctor;
mod explain;
mod fleet;
mod images;
mod kubelet;
mod listing;
mod logging;
mod memory;
mod process;
mod run;
mod virtual_node;

use std::process::ExitCode;

fn main() -> ExitCode {
    if let Some(code) =
        ferrolet_process::helper_main().or_else(ferrolet_builtin::helper_main).or_else(ferrolet_images::helper_main)
    {
        return code;
    }
    memory::use_one_arena();
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.first().and_then(|first| first.to_str()) {
        Some("virtual") => virtual_node::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("containers") => containers::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("images") => images::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("explain") => explain::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("fleet") => fleet::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("run") => run::main(&arguments[1..]),
        Some("doctor") => doctor::main(arguments[1..].to_vec()),
        _ => kubelet::main(arguments).map(|()| ExitCode::SUCCESS),
    };
    let log_is_read = logging::flush();
    outcome.unwrap_or_else(|error| {
        // A service manager can only start the agent again once this one has gone.
        if log_is_read {
            eprintln!("ferrolet: {}", ferrolet_backend::error_chain(&*error));
        }
        ExitCode::FAILURE
    })
}
