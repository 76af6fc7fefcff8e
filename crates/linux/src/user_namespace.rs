//! The host's ids that pods with a user namespace are given. The files in the pods' directories are the only record,
//! so a range is free again when its pod's directory goes.

use std::{fs, ops::Range, path::PathBuf};

use ferrolet_storage::{During, FileError, PodDirs, Result, if_present, make_dirs, replace_file};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The user and group ids of one pod.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IdMappings {
    /// Users.
    pub uid_mappings: Vec<IdMapping>,
    /// Groups.
    pub gid_mappings: Vec<IdMapping>,
}

/// A run of ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IdMapping {
    /// The first, as the node sees it.
    pub host_id: u32,
    /// The first, as the pod sees it.
    pub container_id: u32,
    /// How many.
    pub length: u32,
}

#[derive(Debug)]
pub(crate) struct UserNamespaces {
    pods: PodDirs,
    pool: Range<u64>,
    ids_per_pod: u32,
    allocating: Mutex<()>,
}

impl UserNamespaces {
    /// The pool is the user `kubelet`'s range in `subuid`, or else all ids but the lowest.
    pub fn new(pods: PodDirs, subuid: &str, ids_per_pod: u32) -> Self {
        let granted = subuid.lines().find_map(|line| {
            let (first, length) = line.strip_prefix("kubelet:")?.split_once(':')?;
            let (first, length) = (first.parse::<u32>().ok()?, length.trim().parse::<u32>().ok()?);
            Some(u64::from(first)..u64::from(first) + u64::from(length))
        });
        let Range { start, end } = granted.unwrap_or(0..u64::MAX);
        // The lowest ids are the node's own, and the highest means "none".
        let pool = start.max(ids_per_pod.into())..end.min(u32::MAX.into());
        Self { pods, pool, ids_per_pod, allocating: Mutex::default() }
    }

    /// The pod's ids, which are chosen now if it has none. It blocks.
    pub fn ids(&self, uid: &str) -> Result<IdMappings> {
        let _alone = self.allocating.lock();
        if let Some(recorded) = self.recorded(uid)? {
            return Ok(recorded);
        }
        let mut taken = Vec::new();
        for other in self.pods.list()? {
            taken.extend(self.recorded(&other)?.into_iter().flat_map(|ids| ids.uid_mappings));
        }
        taken.sort_by_key(|run| run.host_id);
        let (length, mut first) = (self.ids_per_pod, self.pool.start);
        for run in taken {
            if u64::from(run.host_id) < first + u64::from(length) {
                first = first.max(u64::from(run.host_id) + u64::from(run.length));
            }
        }
        let host_id = u32::try_from(first).ok().filter(|_| first + u64::from(length) <= self.pool.end);
        let host_id = host_id.ok_or_else(|| FileError::Invalid("no ids are left for another user namespace".into()))?;

        let runs = vec![IdMapping { host_id, container_id: 0, length }];
        let (ids, path) = (IdMappings { uid_mappings: runs.clone(), gid_mappings: runs }, self.file(uid)?);
        make_dirs(self.pods.pod(uid)?.path())?;
        replace_file(&path, &serde_json::to_vec(&ids).during("write", &path)?, 0o644)?;
        Ok(ids)
    }

    /// A damaged file is an error, since its pod may be using any range.
    fn recorded(&self, uid: &str) -> Result<Option<IdMappings>> {
        let path = self.file(uid)?;
        let content = if_present(fs::read(&path)).during("read", &path)?;
        content.map(|content| serde_json::from_slice(&content).during("read", &path)).transpose()
    }

    fn file(&self, uid: &str) -> Result<PathBuf> {
        Ok(self.pods.pod(uid)?.path().join("userns"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_exclusive_lasting_and_freed_with_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let first_id = |uid| {
            let fresh = UserNamespaces::new(PodDirs::new(root.path()), "me:1:2\nkubelet:131072:131072\n", 65536);
            fresh.ids(uid).map(|ids| ids.uid_mappings[0].host_id).ok()
        };
        assert_eq!(["a", "b", "a", "c"].map(first_id), [Some(131_072), Some(196_608), Some(131_072), None]);
        let run = r#"[{"hostId":131072,"containerId":0,"length":65536}]"#;
        let file = fs::read_to_string(root.path().join("pods/a/userns")).unwrap();
        assert_eq!(file, format!(r#"{{"uidMappings":{run},"gidMappings":{run}}}"#));

        fs::remove_dir_all(root.path().join("pods/a")).unwrap();
        assert_eq!(first_id("c"), Some(131_072));
    }

    #[test]
    fn the_nodes_own_ids_are_never_given_out() {
        for subuid in ["", "kubelet:0:1000000"] {
            let root = tempfile::tempdir().unwrap();
            let ids = UserNamespaces::new(PodDirs::new(root.path()), subuid, 65536).ids("a").unwrap();
            assert_eq!(ids.uid_mappings[0].host_id, 65536);
        }
    }
}
