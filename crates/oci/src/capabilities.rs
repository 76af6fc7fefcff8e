//! Sets of Linux capabilities.

use ferrolet_cri::api::LinuxContainerSecurityContext;

use crate::spec::CapabilitySets;

/// In the order of the kernel's numbers.
const ALL: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
/// What images have come to expect of every runtime.
const DEFAULT: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT";

#[derive(Debug, Clone, Copy)]
pub struct Capabilities(u64);

impl Capabilities {
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// `ALL` is applied first, so that single names can make exceptions to it. A drop beats an addition.
    pub fn of(security: &LinuxContainerSecurityContext, available: Self) -> Self {
        if security.privileged {
            return available;
        }
        let asked = security.capabilities.clone().unwrap_or_default();
        let is_all = |name: &String| name.eq_ignore_ascii_case("ALL");
        let mut bits = match (asked.add_capabilities.iter().any(is_all), asked.drop_capabilities.iter().any(is_all)) {
            (_, true) => 0,
            (true, false) => available.0,
            (false, false) => DEFAULT.split(' ').map(bit).sum::<u64>() & available.0,
        };
        for name in asked.add_capabilities.iter().filter(|name| !is_all(name)) {
            // Other runtimes start such a container too. They also take `CAP_NET_ADMIN` for an unknown name.
            if bit(name) == 0 {
                tracing::warn!(capability = ?name, "A container is not given an unknown capability");
            }
            bits |= bit(name);
        }
        for name in &asked.drop_capabilities {
            bits &= !bit(name.to_uppercase().trim_start_matches("CAP_"));
        }
        Self(bits)
    }

    pub fn has(self, name: &str) -> bool {
        self.0 & bit(name) != 0
    }

    pub fn sets(self) -> CapabilitySets {
        let held = ALL.split(' ').enumerate().filter(|(number, _)| self.0 >> number & 1 == 1);
        let names: Vec<_> = held.map(|(_, name)| format!("CAP_{name}")).collect();
        CapabilitySets { bounding: names.clone(), effective: names.clone(), permitted: names }
    }
}

fn bit(name: &str) -> u64 {
    ALL.split(' ').position(|known| known.eq_ignore_ascii_case(name)).map_or(0, |number| 1 << number)
}
