//! Looks a path up in a stack of layers, as overlayfs would.

use std::path::{Path, PathBuf};

use rustix::{
    fs::{self, FileType},
    io::{Errno, Result},
};

use super::attributes::{is_opaque, is_whiteout, kind_of};

/// What would show at `path` if the layer `top` had nothing there. `lower` has the topmost layer first.
pub(super) fn covered(top: &Path, lower: &[PathBuf], path: &Path) -> Result<Option<(PathBuf, FileType)>> {
    if path.ancestors().skip(1).any(|dir| is_opaque(&top.join(dir))) {
        return Ok(None);
    }
    for layer in lower {
        let (mut place, mut hides_lower) = (layer.clone(), false);
        let mut names = path.iter().peekable();
        // One step at a time, so that no link is followed.
        while let Some(name) = names.next() {
            hides_lower |= is_opaque(&place);
            place.push(name);
            match fs::lstat(&place) {
                Err(Errno::NOENT) => break,
                Err(error) => return Err(error),
                Ok(stat) if names.peek().is_none() => return Ok((!is_whiteout(&stat)).then(|| (place, kind_of(&stat)))),
                Ok(stat) if kind_of(&stat) != FileType::Directory => return Ok(None),
                Ok(_) => {}
            }
        }
        if hides_lower {
            break;
        }
    }
    Ok(None)
}
