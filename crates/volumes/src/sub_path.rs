//! Sub-paths. The runtime resolves a mount's path later, when the pod may have swapped it for a link, so it is given a
//! bind mount that no pod can reach.

use std::{fs::File, path::Path};

use ferrolet_storage::{During, Result, SubPath, descriptor_path, make_dirs, remove_tree};
use rustix::fs::{self, FileType};

use crate::mount::unmount;

/// Shows `sub_path` of `volume` at `target`.
pub(crate) fn bind(volume: &Path, sub_path: &str, target: &Path) -> Result<()> {
    let source = SubPath::open(volume, sub_path)?;
    let wanted = fs::fstat(&source.file).during("inspect", &source.path)?;
    if fs::stat(target).is_ok_and(|bound| (bound.st_dev, bound.st_ino) == (wanted.st_dev, wanted.st_ino)) {
        return Ok(());
    }
    // An earlier run of the container saw a file that has since been replaced.
    unmount(target)?;
    remove_tree(target)?;
    if FileType::from_raw_mode(wanted.st_mode) == FileType::Directory {
        make_dirs(target)?;
    } else {
        target.parent().map(make_dirs).transpose()?;
        File::create(target).during("create", target)?;
    }
    rustix::mount::mount_bind(descriptor_path(&source.file), target).during("mount", &source.path)
}
