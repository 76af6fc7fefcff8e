//! Generates the protocol's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["csi.proto"], ["proto"])?;
    // Requests hold secrets and tokens, so none can be printed.
    Ok(tonic_prost_build::configure().btree_map(".").skip_debug(["."]).compile_fds(descriptors)?)
}
