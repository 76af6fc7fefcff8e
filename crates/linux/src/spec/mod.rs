//! What a pod and its containers mean to Linux, in terms that any runtime can carry out. Nothing here does I/O.

mod dns;
mod network;
mod resources;
mod security;
#[cfg(test)]
mod tests;

pub use dns::{Dns, DnsSettings};
pub use network::{HOSTS_PATH, HostName, PortMapping, hosts_file, needs_hosts_file, port_mappings};
pub use resources::{ContainerResources, Limits, ResourcePolicy, ResourceSettings, cpu_shares};
pub(crate) use security::dotted;
pub use security::{ContainerSecurity, Namespaces, PodSecurity, Profile, Scope, SecurityPolicy, sysctls};
