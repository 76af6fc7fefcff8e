//! The end-to-end suite: what a user of a cluster can see of its node's agent. It knows nothing of the agent's code.
//!
//! `FERROLET_E2E_AGENT` names the agent: a program's path, or `stock`. Running against the stock kubelet checks the
//! cases themselves. A case waits for conditions and never asserts on speed; to show that something does not happen,
//! it waits for a later sign of progress and then looks.

mod admission;
mod builtin;
mod certificates;
mod chaos;
mod claims;
mod configuration;
mod cpus;
mod csi;
mod devices;
mod doctor;
mod dra;
mod environment;
mod eviction;
mod explain;
mod fleet;
mod guest;
mod harness;
mod housekeeping;
mod image_store;
mod images;
mod kubeadm;
mod lifecycle;
mod logging;
mod network;
mod node;
mod outages;
mod probes;
mod resources;
mod restart;
mod run;
mod runtimes;
mod security;
mod server;
mod services;
mod static_pods;
mod stats;
mod swap;
mod termination;
mod updates;
mod virtual_nodes;
mod volumes;

fn main() -> std::process::ExitCode {
    if let Some(Err(error)) = ferrolet_csi_stand_in::run_if_asked() {
        eprintln!("the CSI driver failed: {error:#}");
        return std::process::ExitCode::FAILURE;
    }
    harness::run(&[
        guest::machine::CASES,
        guest::kernel::CASES,
        guest::systemd::CASES,
        // Areas with long waits go first, to overlap with the rest.
        static_pods::CASES,
        virtual_nodes::CASES,
        fleet::CASES,
        explain::CASES,
        dra::CASES,
        csi::CASES,
        run::CASES,
        runtimes::CASES,
        termination::CASES,
        lifecycle::CASES,
        images::CASES,
        image_store::CASES,
        volumes::CASES,
        claims::CASES,
        devices::CASES,
        probes::CASES,
        updates::CASES,
        admission::CASES,
        environment::CASES,
        network::CASES,
        services::CASES,
        resources::CASES,
        security::CASES,
        server::CASES,
        stats::CASES,
        node::CASES,
        configuration::CASES,
        eviction::CASES,
        housekeeping::CASES,
        restart::CASES,
        outages::CASES,
        builtin::CASES,
        swap::CASES,
        cpus::CASES,
        certificates::CASES,
        doctor::CASES,
        logging::CASES,
        chaos::CASES,
        kubeadm::CASES,
    ])
}
