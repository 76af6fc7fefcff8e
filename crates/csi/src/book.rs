//! Who may have which volume mounted. A volume is entered before anything is done for it, and struck out after all is undone.

use std::collections::{BTreeMap, BTreeSet};

use ferrolet_backend::PodUid;

const NAME_PREFIX: &str = "kubernetes.io/csi/";

/// One volume on this node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeId {
    pub driver: String,
    pub handle: String,
    pub form: Form,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// A persistent file system.
    Files,
    /// A file system that lives with its pod, and is neither attached nor staged.
    Inline,
    /// A device, whose directories go by its persistent volume's name.
    Block(String),
}

impl VolumeId {
    /// Its name in the Node's status.
    pub fn unique_name(&self) -> String {
        format!("{NAME_PREFIX}{}^{}", self.driver, self.handle)
    }

    /// The persistent file system that has this name in the Node's status.
    pub fn of_files(unique_name: &str) -> Option<Self> {
        let (driver, handle) = unique_name.strip_prefix(NAME_PREFIX)?.split_once('^')?;
        Some(Self { driver: driver.into(), handle: handle.into(), form: Form::Files })
    }
}

/// One pod's mount.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    pub pod: PodUid,
    /// The volume's name in the pod's directory.
    pub name: String,
}

#[derive(Default)]
pub struct Held {
    pub users: BTreeSet<User>,
    /// Known to need an attachment. The disk does not say.
    pub attached: bool,
    /// Staged by this agent. A record alone may be from before a reboot.
    pub staged: bool,
}

#[derive(Default)]
pub struct Book {
    pub volumes: BTreeMap<VolumeId, Held>,
    /// Mounts whose record is lost or damaged, so that they could be of any volume.
    pub nameless: BTreeSet<User>,
}

impl Book {
    /// Enters a user, unless the volume is `exclusive` and another pod has it.
    pub fn enter(&mut self, id: &VolumeId, user: &User, exclusive: bool) -> bool {
        // A mount that has lost its record still has its persistent volume's name.
        let namesakes = self.nameless.iter().filter(|other| other.name == user.name);
        let mut users = self.volumes.get(id).into_iter().flat_map(|held| &held.users).chain(namesakes).peekable();
        if exclusive && users.peek().is_some() && users.all(|other| other.pod != user.pod) {
            return false;
        }
        self.volumes.entry(id.clone()).or_default().users.insert(user.clone());
        self.nameless.remove(user);
        true
    }

    pub fn change(&mut self, id: &VolumeId, change: impl FnOnce(&mut Held)) {
        self.volumes.get_mut(id).map(change);
    }

    pub fn is_unused(&self, id: &VolumeId) -> bool {
        self.volumes.get(id).is_some_and(|held| held.users.is_empty())
    }

    /// The volumes that wait to be unstaged.
    pub fn unused(&self) -> Vec<VolumeId> {
        self.volumes.keys().filter(|id| self.is_unused(id)).cloned().collect()
    }

    /// A pod's mounts, each with its volume if that is known.
    pub fn of_pod(&self, pod: &PodUid) -> Vec<(User, Option<VolumeId>)> {
        let named = self.volumes.iter().flat_map(|(id, held)| held.users.iter().map(move |user| (user, Some(id))));
        let all = named.chain(self.nameless.iter().map(|user| (user, None)));
        all.filter(|(user, _)| user.pod == *pod).map(|(user, id)| (user.clone(), id.cloned())).collect()
    }

    /// What `volumesInUse` should be. Of what is `listed` now, only a CSI volume that cannot be mounted is dropped.
    pub fn in_use(&self, listed: &[String]) -> BTreeSet<String> {
        let held: Vec<_> = self.volumes.iter().map(|(id, held)| (id.unique_name(), held.attached)).collect();
        let stays = |name: &&String| {
            let is_ours = name.starts_with(NAME_PREFIX);
            !is_ours || !self.nameless.is_empty() || held.iter().any(|(held, _)| held == *name)
        };
        let attached = held.iter().filter(|(_, attached)| *attached).map(|(name, _)| name);
        listed.iter().filter(stays).chain(attached).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(handle: &str) -> VolumeId {
        VolumeId { driver: "d".into(), handle: handle.into(), form: Form::Files }
    }

    fn user(pod: &str) -> User {
        User { pod: pod.into(), name: "pv".into() }
    }

    #[test]
    fn an_exclusive_volume_has_one_pod() {
        let mut book = Book::default();
        for (pod, exclusive, enters) in [("a", true, true), ("a", true, true), ("b", true, false), ("c", false, true)] {
            assert_eq!(book.enter(&id("1"), &user(pod), exclusive), enters, "{pod}");
        }
        assert!(book.of_pod(&"b".into()).is_empty());
    }

    #[test]
    fn only_what_cannot_be_mounted_leaves_the_list() {
        let name = |handle| id(handle).unique_name();
        let listed = [name("recovered"), name("stale"), "kubernetes.io/iscsi/disk".to_owned()];
        let mut book = Book::default();
        for handle in ["recovered", "new", "never-attached"] {
            book.enter(&id(handle), &user("a"), false);
        }
        book.change(&id("new"), |held| held.attached = true);
        assert_eq!(book.in_use(&listed), [name("new"), name("recovered"), listed[2].clone()].into());
        book.nameless.insert(user("b"));
        assert!(book.in_use(&listed).contains(&name("stale")));
    }
}
