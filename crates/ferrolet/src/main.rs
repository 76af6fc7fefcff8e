//! The `ferrolet` program. Without a subcommand it is a kubelet.

mod kubelet;
mod logging;
mod process;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    match kubelet::main(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferrolet: {}", ferrolet_backend::error_chain(&*error));
            ExitCode::FAILURE
        }
    }
}
