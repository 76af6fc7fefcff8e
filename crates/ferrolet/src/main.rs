//! The `ferrolet` program. Without a subcommand it is a kubelet.

mod containers;
mod doctor;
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
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.first().and_then(|first| first.to_str()) {
        Some("virtual") => virtual_node::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("containers") => containers::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("images") => images::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("fleet") => fleet::main(&arguments[1..]).map(|()| ExitCode::SUCCESS),
        Some("run") => run::main(&arguments[1..]),
        Some("doctor") => doctor::main(arguments[1..].to_vec()),
        _ => kubelet::main(arguments).map(|()| ExitCode::SUCCESS),
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            eprintln!("ferrolet: {}", ferrolet_backend::error_chain(&*error));
            ExitCode::FAILURE
        }
    }
}
