//! `cargo xtask package`: a Debian package around a built agent and the files in `packaging/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::cargo;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MANUAL: &str = "usr/share/man/man8";
const DOC_DIR: &str = "usr/share/doc/ferrolet";

/// Each file's place in the workspace and in the package, and its mode.
const FILES: [(&str, &str, u32); 6] = [
    ("packaging/debian/postinst", "DEBIAN/postinst", 0o755),
    ("packaging/debian/prerm", "DEBIAN/prerm", 0o755),
    ("packaging/ferrolet-switch", "usr/sbin/ferrolet-switch", 0o755),
    ("packaging/kubelet-drop-in.conf", "usr/share/ferrolet/kubelet-drop-in.conf", 0o644),
    ("packaging/ferrolet.8", "usr/share/man/man8/ferrolet.8", 0o644),
    ("LICENSE", "usr/share/doc/ferrolet/copyright", 0o644),
];

/// The manual and what it links to. They keep their places in the workspace, so that the links hold.
const DOCUMENTS: [&str; 3] = ["docs", "CHANGELOG.md", "crates/node/examples"];

#[derive(clap::Args)]
pub struct Options {
    /// Build for this Rust target, such as aarch64-unknown-linux-gnu or x86_64-unknown-linux-musl
    #[arg(long, value_name = "TRIPLE", conflicts_with = "agent")]
    target: Option<String>,
}

pub fn run(options: &Options, agent: Option<PathBuf>) -> Result<()> {
    let mut build = vec!["--package=ferrolet", "--release", "--locked"];
    build.extend(options.target.iter().flat_map(|target| ["--target", target]));
    println!("{}", make(&agent.map_or_else(|| cargo::build_agent(&build), Ok)?)?.display());
    Ok(())
}

/// Packs `agent`, for the machine and the libraries that it was built for, and gives the package's path.
pub fn make(agent: &Path) -> Result<PathBuf> {
    let workspace = &cargo::workspace();
    let program = read(agent)?;
    let architecture = architecture(&program).with_context(|| agent.display().to_string())?;

    let staged = tempfile::tempdir()?;
    let root = staged.path();
    put(root, "usr/bin/ferrolet", &program, 0o755)?;
    for (source, destination, mode) in FILES {
        put(root, destination, &read(&workspace.join(source))?, mode)?;
    }
    put_documents(root, workspace)?;
    succeed(Command::new("gzip").args(["-9n", "ferrolet.8"]).current_dir(root.join(MANUAL)))?;
    symlink("ferrolet.8.gz", root.join(MANUAL).join("ferrolet-switch.8.gz"))?;
    let control = include_str!("../../packaging/debian/control")
        .replace("{version}", VERSION)
        .replace("{architecture}", architecture)
        .replace("{size}", &program.len().div_ceil(1024).to_string())
        .replace("{depends}", &depends(&program).join(", "))
        .replace("Depends: \n", "");
    put(root, "DEBIAN/control", control.as_bytes(), 0o644)?;

    let directory = workspace.join("target/debian");
    fs::create_dir_all(&directory)?;
    let package = directory.join(format!("ferrolet_{VERSION}_{architecture}.deb"));
    // gzip is what every release of dpkg reads.
    succeed(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).args([root, &package]))?;
    Ok(package)
}

fn put_documents(root: &Path, workspace: &Path) -> Result<()> {
    let mut ahead = Vec::from(DOCUMENTS.map(PathBuf::from));
    while let Some(name) = ahead.pop() {
        let source = workspace.join(&name);
        if source.is_dir() {
            for entry in fs::read_dir(source)? {
                ahead.push(name.join(entry?.file_name()));
            }
        } else {
            put(root, Path::new(DOC_DIR).join(name), &read(&source)?, 0o644)?;
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file under `root`, with modes that do not depend on the caller's umask.
fn put(root: &Path, name: impl AsRef<Path>, content: &[u8], mode: u32) -> Result<()> {
    let path = root.join(name);
    for directory in path.ancestors().skip(1).take_while(|directory| directory.starts_with(root)) {
        fs::create_dir_all(directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    fs::write(&path, content)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Debian's name for the machine in an ELF header.
fn architecture(program: &[u8]) -> Result<&'static str> {
    match program.get(18..20).filter(|_| program.starts_with(b"\x7fELF")) {
        Some([62, 0]) => Ok("amd64"),
        Some([183, 0]) => Ok("arm64"),
        _ => bail!("not a Linux program for amd64 or arm64"),
    }
}

/// The libraries that a program names, with the newest of glibc's symbol versions. `dpkg-shlibdeps` would need the
/// target's libraries installed.
fn depends(program: &[u8]) -> Vec<String> {
    let names = || program.split(|byte| *byte == 0);
    let minor = |name: &[u8]| str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?.split('.').next()?.parse().ok();
    let libc = names().filter_map(minor).max().map(|minor: u32| format!("libc6 (>= 2.{minor})"));
    let unwinder = names().any(|name| name == b"libgcc_s.so.1").then(|| "libgcc-s1 | libgcc1".to_owned());
    libc.into_iter().chain(unwinder).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_are_what_the_program_names() {
        let linked = b"\0GLIBC_2.2.5\0GLIBC_2.34\0GLIBC_2.9\0GLIBC_PRIVATE\0libgcc_s.so.1\0";
        assert_eq!(depends(linked), ["libc6 (>= 2.34)", "libgcc-s1 | libgcc1"]);
        assert!(depends(b"\0a static program\0").is_empty());
    }

    #[test]
    fn the_links_of_the_packed_manual_lead_somewhere() {
        let root = tempfile::tempdir().unwrap();
        put_documents(root.path(), &cargo::workspace()).unwrap();
        let top = root.path().join(DOC_DIR);
        assert!(top.join("docs/install.md").exists());
        let files = fs::read_dir(top.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        for page in files.chain([top.join("CHANGELOG.md")]).filter(|file| file.extension() == Some("md".as_ref())) {
            for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
                let target = link.split([')', '#']).next().unwrap();
                let is_packed = page.parent().unwrap().join(target).exists();
                assert!(is_packed || target.contains("://"), "{} links to {target}", page.display());
            }
        }
    }

    #[test]
    fn only_linux_programs_are_packed() {
        let header = |machine| [b"\x7fELF".as_slice(), &[0; 14], &[machine, 0]].concat();
        assert_eq!(
            [62, 183, 3].map(|machine| architecture(&header(machine)).ok()),
            [Some("amd64"), Some("arm64"), None]
        );
        assert!(architecture(b"#!/bin/sh\n").is_err());
    }
}
