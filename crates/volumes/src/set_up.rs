//! Puts a planned volume in place. All of it blocks, and any of it may be repeated.

use std::path::Path;

use ferrolet_backend::{Error, PodExt, Result, VolumeContent, api::Pod};
use ferrolet_storage::{During, FsGroup, Plugin, PodDirs, make_dirs, nested_mount_points, write_files};

use crate::{
    host_path,
    mount::{is_mounted, run_program},
    plan::{Plan, Source},
};

pub(crate) fn set_up(pod: &Pod, plan: &Plan, content: &VolumeContent, dirs: &PodDirs, program: &Path) -> Result<()> {
    match &plan.source {
        Source::Empty { dir, medium } => {
            let group = FsGroup::of(pod)?;
            medium.provide(dir, group)?;
            if let VolumeContent::Files(files) = content {
                write_files(dir.path(), files, group, &nested_mount_points(pod, &plan.name))?;
            }
        }
        Source::HostPath { path, kind } => host_path::check(path, kind)?,
        Source::LocalBlock { map, path } => map.link_to(path).and_then(|()| map.hold(path))?,
        Source::Driver { .. } => return Err(Error::failed("a CSI volume needs an API server")),
        Source::Nfs { dir, .. } | Source::Local { dir, .. } if is_mounted(dir.path())? => {}
        Source::Nfs { dir, export, options } => {
            make_dirs(dir.path())?;
            run_program(program, "nfs", options, export.as_ref(), dir.path())?;
        }
        Source::Local { dir, path, options } => {
            if !path.metadata().during("inspect", path)?.is_dir() {
                return Err(Error::failed(format!("local volume {} is not a directory", path.display())));
            }
            // Ownership comes first, because a volume that is found mounted counts as done.
            if let Some(group) = FsGroup::of(pod)?.filter(|_| !options.iter().any(|option| option == "ro")) {
                give_to_group(pod, &plan.name, path, group, dirs)?;
            }
            make_dirs(dir.path())?;
            if options.is_empty() {
                rustix::mount::mount_bind(path, dir.path()).during("mount", path)?;
            } else {
                let options = [&["bind".to_owned()], &options[..]].concat();
                run_program(program, "none", &options, path.as_ref(), dir.path())?;
            }
        }
    }
    Ok(())
}

/// Whether the pod takes a volume whose root has its `fsGroup` to have that throughout.
pub fn skips_matching_root(pod: &Pod) -> bool {
    let context = pod.spec().security_context.as_ref();
    context.is_some_and(|context| context.fs_group_change_policy.as_deref() == Some("OnRootMismatch"))
}

fn give_to_group(pod: &Pod, name: &str, path: &Path, group: FsGroup, dirs: &PodDirs) -> Result<()> {
    let root_matches = group.owns_root(path)?;
    if root_matches && skips_matching_root(pod) {
        return Ok(());
    }
    // A volume is not taken from under a pod that uses it (`localVolumeMounter.SetUpAt`).
    for other in dirs.list()? {
        if is_mounted(dirs.pod(&other)?.volume(Plugin::Local, name)?.path())? {
            if !root_matches {
                tracing::warn!(pod = %pod.to_ref(), volume = name, "fsGroup is not applied: pod {other} uses the volume");
            }
            return Ok(());
        }
    }
    Ok(group.apply(path)?)
}
