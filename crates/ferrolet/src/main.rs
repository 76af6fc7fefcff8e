//! The `ferrolet` program. Without a subcommand it is a kubelet.

mod containers;
mod doctor;
mod explain;
mod fleet;
mod images;
mod kubelet;
mod listing;
mod memory;
mod output;
mod process;
mod run;
mod virtual_node;

use std::process::ExitCode;

use ferrolet_node::logging;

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
    logging::conclude("ferrolet", outcome.map_err(|error| ferrolet_backend::error_chain(&*error)))
}
