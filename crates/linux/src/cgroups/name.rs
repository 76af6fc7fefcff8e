//! The kubelet's names for cgroups.

use ferrolet_rules::resources::Qos;

/// How cgroups are named. It must be the container runtime's choice too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CgroupDriver {
    /// As plain directories.
    #[default]
    Cgroupfs,
    /// As systemd slices.
    Systemd,
}

/// The paths of the `kubepods` tree, each from the root of a hierarchy.
#[derive(Debug, Clone)]
pub(super) struct Names {
    driver: CgroupDriver,
    root: Vec<String>,
}

impl Names {
    pub fn new(driver: CgroupDriver, root: &str) -> Self {
        Self { driver, root: root.split('/').filter(|part| !part.is_empty()).map(String::from).collect() }
    }

    /// The parent of a class's pods. That of guaranteed pods is `kubepods` itself.
    pub fn class(&self, qos: Qos) -> String {
        self.path(qos, None)
    }

    pub fn pod(&self, qos: Qos, uid: &str) -> String {
        self.path(qos, Some(&format!("pod{uid}")))
    }

    /// The UID in the name of a pod's directory.
    pub fn uid(&self, directory: &str) -> Option<String> {
        match self.driver {
            CgroupDriver::Cgroupfs => directory.strip_prefix("pod").map(String::from),
            CgroupDriver::Systemd => Some(directory.strip_suffix(".slice")?.rsplit_once("-pod")?.1.replace('_', "-")),
        }
    }

    fn path(&self, qos: Qos, leaf: Option<&str>) -> String {
        let class = match qos {
            Qos::Guaranteed => None,
            Qos::Burstable => Some("burstable"),
            Qos::BestEffort => Some("besteffort"),
        };
        let (mut path, mut slice) = (String::new(), Vec::new());
        for part in self.root.iter().map(String::as_str).chain(["kubepods"]).chain(class).chain(leaf) {
            path += &match self.driver {
                CgroupDriver::Cgroupfs => format!("/{part}"),
                CgroupDriver::Systemd => {
                    slice.push(part.replace('-', "_"));
                    format!("/{}.slice", slice.join("-"))
                }
            };
        }
        path
    }
}

#[cfg(test)]
mod tests {
    use super::{CgroupDriver::*, *};

    #[test]
    fn names_are_the_kubelets_and_give_the_uid_back() {
        for (driver, root, qos, expected) in [
            (Cgroupfs, "", Qos::Guaranteed, "/kubepods/poda-b"),
            (Cgroupfs, "/", Qos::Burstable, "/kubepods/burstable/poda-b"),
            (Cgroupfs, "/kubelet", Qos::BestEffort, "/kubelet/kubepods/besteffort/poda-b"),
            (Systemd, "/", Qos::Guaranteed, "/kubepods.slice/kubepods-poda_b.slice"),
            (Systemd, "", Qos::Burstable, "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"),
            (Systemd, "/k", Qos::Guaranteed, "/k.slice/k-kubepods.slice/k-kubepods-poda_b.slice"),
        ] {
            let names = Names::new(driver, root);
            assert_eq!(names.pod(qos, "a-b"), expected);
            assert_eq!(names.uid(expected.rsplit('/').next().unwrap()).as_deref(), Some("a-b"));
            assert_eq!(names.uid(names.class(Qos::Burstable).rsplit('/').next().unwrap()), None);
        }
    }
}
