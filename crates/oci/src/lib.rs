//! The configuration that crun or runc makes a container from.
//!
//! [`Host::bundle`] turns CRI's description of a container into OCI's, confined as under containerd's defaults. A
//! pod's annotations never reach it, since OCI runtimes take orders from annotations. The image is hostile: nothing
//! here follows one of its links out of it.

mod apparmor;
mod bundle;
mod capabilities;
mod cdi;
mod devices;
mod host;
mod mounts;
mod pod_files;
mod process;
mod resources;
mod rootfs;
mod seccomp;
mod spec;
#[cfg(test)]
mod tests;
mod users;

pub use ferrolet_storage::{FileError as Error, Result};

pub use crate::{
    bundle::{Bundle, Image, Inputs, Joined},
    host::Host,
    pod_files::PodFiles,
    process::exec_process,
};
