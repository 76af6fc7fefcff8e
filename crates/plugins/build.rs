//! Generates the protocol's messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(["registration.proto"], ["proto"])?)?)
}
