//! The driver as a program of its own, for the benchmark.

fn main() -> anyhow::Result<()> {
    ferrolet_csi_stand_in::run_if_asked()
        .unwrap_or_else(|| anyhow::bail!("usage: csi-driver NAME DIRECTORY ABILITY..."))
}
