//! Where the runtime writes logs, and the links by which collectors find them. Methods that return a result block.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ferrolet_backend::PodRef;
use ferrolet_storage::{During, Result, element, if_present, list_dir, remove_tree};

const LONGEST_LINK_STEM: usize = 251;
/// The core keeps this many runs of a container.
const RUNS_KEPT: usize = 2;

#[derive(Debug)]
pub struct LogFiles {
    pub pods: PathBuf,
    pub links: PathBuf,
}

/// A file that is garbage unless the runtime still has the run that writes `log`.
pub struct Suspect {
    file: PathBuf,
    log: PathBuf,
}

/// A run's log, from its pod's directory.
pub fn relative_path(container: &str, attempt: u32) -> String {
    format!("{container}/{attempt}.log")
}

impl LogFiles {
    /// A name that is too long loses the end of the pod's name, never the UID.
    pub fn directory(&self, pod: &PodRef) -> Result<PathBuf> {
        let names = format!("{}_{}", pod.namespace, pod.name);
        let names = &names[..names.floor_char_boundary(254_usize.saturating_sub(pod.uid.len()))];
        Ok(self.pods.join(element(&format!("{names}_{}", pod.uid))?))
    }

    /// Makes the pod's directory, and in it the container's.
    pub fn make_directory(&self, pod: &PodRef, container: Option<&str>) -> Result<()> {
        let mut directory = self.directory(pod)?;
        directory.extend(container.map(element).transpose()?);
        fs::create_dir_all(&directory).during("create", &directory)
    }

    /// One more than the highest attempt that left a log.
    pub fn next_attempt(&self, pod: &PodRef, container: &str) -> Result<u32> {
        let names = list_dir(&self.directory(pod)?.join(element(container)?))?;
        let attempts = names.iter().filter_map(|name| attempt_of(name));
        Ok(attempts.max().map_or(0, |highest| highest.saturating_add(1)))
    }

    pub fn link(&self, pod: &PodRef, container: &str, attempt: u32, id: &str) -> Result<()> {
        let link = self.link_path(pod, container, id)?;
        if link.is_symlink() {
            return Ok(());
        }
        fs::create_dir_all(&self.links).during("create", &self.links)?;
        symlink(self.directory(pod)?.join(relative_path(container, attempt)), &link).during("create", &link)
    }

    /// Removes a run's log, its rotations and its link.
    pub fn remove_run(&self, pod: &PodRef, container: &str, attempt: u32, id: &str) -> Result<()> {
        let (directory, log) = (self.directory(pod)?.join(element(container)?), format!("{attempt}.log"));
        for name in list_dir(&directory)?.iter().filter(|name| name.starts_with(&log)) {
            remove_file(&directory.join(name))?;
        }
        remove_file(&self.link_path(pod, container, id)?)
    }

    /// The pods that have a directory.
    pub fn pods(&self) -> Result<Vec<PodRef>> {
        let parse = |directory: &String| match directory.splitn(3, '_').collect::<Vec<_>>()[..] {
            [namespace, name, uid] if element(uid).is_ok() => {
                Some(PodRef { uid: uid.into(), namespace: namespace.into(), name: name.into() })
            }
            _ => None,
        };
        Ok(list_dir(&self.pods)?.iter().filter_map(parse).collect())
    }

    /// Removes a pod's directory and the links into it.
    pub fn remove_pod(&self, uid: &str) -> Result<()> {
        for pod in self.pods()?.iter().filter(|pod| *pod.uid == *uid) {
            let directory = self.directory(pod)?;
            for name in list_dir(&self.links)?.iter().filter(|name| name.starts_with(&pod.name)) {
                let link = self.links.join(name);
                if fs::read_link(&link).is_ok_and(|target| target.starts_with(&directory)) {
                    remove_file(&link)?;
                }
            }
            remove_tree(&directory)?;
        }
        Ok(())
    }

    /// The links that lead nowhere, and the logs of runs before each container's last two.
    pub fn suspects(&self) -> Result<Vec<Suspect>> {
        let links = list_dir(&self.links)?.into_iter().map(|name| self.links.join(name));
        let dangling = links.filter(|link| link.extension().is_some_and(|it| it == "log") && !link.exists());
        let mut suspects: Vec<_> =
            dangling.filter_map(|file| Some(Suspect { log: fs::read_link(&file).ok()?, file })).collect();
        for pod in self.pods()? {
            let pod = self.directory(&pod)?;
            for directory in list_dir(&pod)?.iter().map(|container| pod.join(container)).filter(|path| path.is_dir()) {
                let names = list_dir(&directory)?;
                let attempts: BTreeSet<_> = names.iter().filter_map(|name| attempt_of(name)).collect();
                for attempt in attempts.into_iter().rev().skip(RUNS_KEPT) {
                    let log = directory.join(format!("{attempt}.log"));
                    let files = names.iter().filter(|name| attempt_of(name) == Some(attempt));
                    suspects.extend(files.map(|name| Suspect { file: directory.join(name), log: log.clone() }));
                }
            }
        }
        Ok(suspects)
    }

    /// Removes the suspects whose logs are not among those `held` by the runtime.
    pub fn remove_lost(suspects: &[Suspect], held: &HashSet<PathBuf>) -> Result<()> {
        suspects.iter().filter(|suspect| !held.contains(&suspect.log)).try_for_each(|lost| remove_file(&lost.file))
    }

    fn link_path(&self, pod: &PodRef, container: &str, id: &str) -> Result<PathBuf> {
        let stem = format!("{}_{}_{container}-{id}", pod.name, pod.namespace);
        Ok(self.links.join(element(&format!("{}.log", &stem[..stem.floor_char_boundary(LONGEST_LINK_STEM)]))?))
    }
}

/// The attempt in the name of a log or of one of its rotations.
fn attempt_of(name: &str) -> Option<u32> {
    name.split_once(".log")?.0.parse().ok()
}

/// Removes a file that may be gone already.
pub fn remove_file(path: &Path) -> Result<()> {
    if_present(fs::remove_file(path)).map(drop).during("remove", path)
}
