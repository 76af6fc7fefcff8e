//! Generates the protocols' messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["device_plugin.proto", "dra.proto", "pod_resources.proto"], ["proto"])?;
    // A plugin's answer holds a container's environment, so it cannot be printed.
    Ok(tonic_prost_build::configure().btree_map(".").skip_debug([".v1beta1"]).compile_fds(descriptors)?)
}
