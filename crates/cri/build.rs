//! Generates the protocol's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["cri.proto"], ["proto"])?;
    // Many messages hold a password, a command line or an environment, so none can be printed.
    Ok(tonic_prost_build::configure().btree_map(".").skip_debug(["."]).compile_fds(descriptors)?)
}
