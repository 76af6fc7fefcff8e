//! What holds an `emptyDir` or the files of a volume: the disk, memory or huge pages.

use std::{ffi::CString, io, path::Path};

use ferrolet_backend::{
    Error, Result,
    api::{EmptyDirVolumeSource, Pod},
};
use ferrolet_formats::Quantity;
use ferrolet_rules::resources::{Bound, MEMORY, amount, is_limited};
use ferrolet_storage::{During, FsGroup, VolumeDir, make_dirs};
use rustix::mount::{MountFlags, mount};

use crate::mount::is_mounted;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Disk,
    Memory { size: Option<i64> },
    HugePages { page_size: i64 },
}

impl Medium {
    /// Memory, as much as the node and the pod allow (`calculateEmptyDirMemorySize`).
    pub(crate) fn memory(pod: &Pod, allocatable: Option<i64>, size_limit: Option<i64>) -> Self {
        let pod_limit = is_limited(pod, MEMORY).then(|| Bound::Limit.of_pod(pod).remove(MEMORY)).flatten();
        Self::Memory { size: [allocatable, pod_limit, size_limit].into_iter().flatten().filter(|size| *size > 0).min() }
    }

    pub(crate) fn of_empty_dir(pod: &Pod, source: &EmptyDirVolumeSource, allocatable: Option<i64>) -> Result<Self> {
        match source.medium.as_deref().unwrap_or_default() {
            "" => Ok(Self::Disk),
            "Memory" => Ok(Self::memory(pod, allocatable, source.size_limit.as_ref().map(|it| amount(MEMORY, it)))),
            medium if medium == "HugePages" || medium.starts_with("HugePages-") => Self::huge_pages(pod, medium),
            medium => Err(Error::failed(format!("unknown storage medium {medium:?}"))),
        }
    }

    /// The page size must be one that the pod requests (`getPageSizeMountOption`).
    fn huge_pages(pod: &Pod, medium: &str) -> Result<Self> {
        let bytes = |size: &str| Quantity::parse(size).ok().map(Quantity::value);
        let requests = Bound::Request.of_pod(pod);
        let mut sizes: Vec<_> = requests.keys().filter_map(|name| bytes(name.strip_prefix("hugepages-")?)).collect();
        if let Some(named) = medium.strip_prefix("HugePages-") {
            sizes.retain(|size| Some(*size) == bytes(named));
        }
        match sizes[..] {
            [] => Err(Error::failed(format!("medium {medium} needs a request for such huge pages"))),
            [page_size] => Ok(Self::HugePages { page_size }),
            _ => Err(Error::failed(format!("medium {medium} must name a size when the pod requests several"))),
        }
    }

    /// Makes an empty volume that the whole pod can write, unless the volume is there.
    pub(crate) fn provide(self, dir: &VolumeDir, group: Option<FsGroup>) -> Result<()> {
        if self != Self::Disk && !is_mounted(dir.path())? {
            make_dirs(dir.path())?;
            self.mount(dir.path(), group).during("mount", dir.path())?;
        }
        if !dir.is_ready() {
            if self == Self::Disk {
                dir.create()?;
                group.map(|group| group.apply(dir.path())).transpose()?;
            }
            dir.mark_ready()?;
        }
        Ok(())
    }

    /// The mode and group are options of the mount, so no crash can leave a volume without them. The sticky
    /// bit is tmpfs's default, which the stock kubelet leaves.
    fn mount(self, path: &Path, group: Option<FsGroup>) -> io::Result<()> {
        let access = group.map_or_else(|| "mode=1777".to_owned(), |group| format!("mode=3777,gid={}", group.id()));
        let mount = |source, kind, options: &str| -> io::Result<()> {
            Ok(mount(source, path, kind, MountFlags::empty(), CString::new(access.clone() + options)?.as_c_str())?)
        };
        match self {
            Self::Disk => Ok(()),
            Self::HugePages { page_size } => mount("nodev", "hugetlbfs", &format!(",pagesize={page_size}")),
            Self::Memory { size } => {
                let size = size.map(|size| format!(",size={size}")).unwrap_or_default();
                match mount("tmpfs", "tmpfs", &format!("{size},noswap")) {
                    // `noswap` came with Linux 6.4, and is refused inside a user namespace.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => mount("tmpfs", "tmpfs", &size),
                    outcome => outcome,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_medium_follows_the_pod() {
        let memory = |size| Some(Medium::Memory { size: Some(size) });
        let pages = |page_size| Some(Medium::HugePages { page_size });
        let both = json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"});
        let cases = [
            (json!({}), json!({}), Some(Medium::Disk)),
            (json!({"medium": "Memory"}), json!({}), memory(1000)),
            (json!({"medium": "Memory", "sizeLimit": "0"}), json!({"memory": "500"}), memory(500)),
            (json!({"medium": "Memory", "sizeLimit": "100"}), json!({"memory": "500"}), memory(100)),
            (json!({"medium": "Memory", "sizeLimit": "1Gi"}), json!({"memory": "2Gi"}), memory(1000)),
            (json!({"medium": "HugePages"}), json!({"hugepages-2Mi": "4Mi"}), pages(2 << 20)),
            (json!({"medium": "HugePages"}), json!({}), None),
            (json!({"medium": "HugePages"}), both.clone(), None),
            (json!({"medium": "HugePages-1Gi"}), both.clone(), pages(1 << 30)),
            (json!({"medium": "HugePages-4Mi"}), both, None),
            (json!({"medium": "Tape"}), json!({}), None),
        ];
        for (source, resources, expected) in cases {
            let container = json!({"name": "c", "resources": {"limits": resources, "requests": resources}});
            let pod = from_value(json!({"spec": {"containers": [container]}})).unwrap();
            let medium = Medium::of_empty_dir(&pod, &from_value(source.clone()).unwrap(), Some(1000));
            assert_eq!(medium.ok(), expected, "{source} with {resources}");
        }
    }
}
