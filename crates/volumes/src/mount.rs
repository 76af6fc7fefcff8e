//! The mount table, asked one path at a time. Reading all of it costs more the more pods there are.

use std::{
    ffi::OsStr,
    io,
    path::Path,
    process::{Command, Stdio},
};

use ferrolet_storage::{During, Result, if_present};
use rustix::{
    fs::{self, AtFlags, Statx, StatxAttributes, StatxFlags},
    io::Errno,
    mount::{self, MountPropagationFlags, UnmountFlags},
};

/// What the kernel knows of a path without asking a file server.
fn inspect(path: &Path) -> io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let found = fs::statx(fs::CWD, path, flags, StatxFlags::MNT_ID)?;
    if !found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) {
        return Err(io::Error::other("volumes need Linux 5.8 or later"));
    }
    Ok(found)
}

/// Whether something is mounted at exactly `path`. It blocks.
pub fn is_mounted(path: &Path) -> Result<bool> {
    let found = if_present(inspect(path)).during("inspect", path)?;
    Ok(found.is_some_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)))
}

/// Unmounts all that is stacked on `path`. It never detaches lazily, which would hide that a volume is still in use.
pub(crate) fn unmount(path: &Path) -> Result<()> {
    loop {
        match mount::unmount(path, UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).during("unmount", path),
        }
    }
}

/// Puts `root` on a shared mount, so that mounts under it reach containers and those of containers reach the host.
pub(crate) fn share(root: &Path) -> Result<()> {
    let id = format!("{} ", inspect(root).during("inspect", root)?.stx_mnt_id);
    let table = Path::new("/proc/self/mountinfo");
    let table = std::fs::read(table).during("read", table)?;
    let is_shared =
        |line: &str| line.split(' ').skip(6).take_while(|it| *it != "-").any(|it| it.starts_with("shared:"));
    if String::from_utf8_lossy(&table).lines().any(|line| line.starts_with(&id) && is_shared(line)) {
        return Ok(());
    }
    if !is_mounted(root)? {
        mount::mount_bind_recursive(root, root).during("bind", root)?;
    }
    mount::mount_change(root, MountPropagationFlags::SHARED | MountPropagationFlags::REC).during("share", root)
}

/// Mounts through the host's `mount` program, which knows every option and each file system's helper.
pub(crate) fn run_program(program: &Path, kind: &str, options: &[String], source: &OsStr, target: &Path) -> Result<()> {
    let mut command = Command::new(program);
    command.args(["-t", kind]);
    if !options.is_empty() {
        command.args(["-o", &options.join(",")]);
    }
    run(command.arg("--").arg(source).arg(target), "mount", Path::new(source))
}

/// Runs a program of the host that does `action` to `path`.
pub(crate) fn run(command: &mut Command, action: &'static str, path: &Path) -> Result<()> {
    let output = command.stdin(Stdio::null()).output().during("run", Path::new(command.get_program()))?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{}: {}", output.status, complaint.trim()))).during(action, path)
}
