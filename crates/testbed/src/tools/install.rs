//! The ways to get a missing tool. None of them starts or enables a service on the host.

use std::fmt;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;

use super::catalog::Tool;
use super::{CACHE, go_arch, which};
use crate::digest::sha256_hex;
use crate::process::on_host;

pub(super) enum Source {
    /// A package that is unpacked into the cache. Its scripts, which would start its daemon, never run.
    DebianUnpacked(&'static str),
    /// A package with libraries to depend on and no daemon.
    DebianInstalled(&'static str),
    Conda(&'static [&'static str]),
    /// A release by the makers: one gzipped archive, or one file for each `{program}`.
    Download {
        base: &'static str,
        file: &'static str,
        checksums: &'static str,
    },
}

impl Source {
    pub(super) fn is_available(&self) -> bool {
        match self {
            Self::DebianUnpacked(_) | Self::DebianInstalled(_) => which("apt-get").is_some(),
            Self::Conda(_) => which("micromamba").is_some(),
            Self::Download { .. } => true,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DebianUnpacked(package) => write!(out, "the package {package}, unpacked under {CACHE}"),
            Self::DebianInstalled(package) => write!(out, "the package {package}, with apt-get"),
            Self::Conda(_) => write!(out, "conda-forge, under {CACHE}"),
            Self::Download { base, .. } => write!(out, "{}, under {CACHE}", base.replace("{arch}", go_arch())),
        }
    }
}

#[derive(Default)]
pub(super) struct Installer {
    has_package_lists: bool,
}

impl Installer {
    /// Installs `tool`, in `home` unless the system's package manager takes it.
    pub(super) fn install(&mut self, source: &Source, tool: &Tool, home: &Path) -> Result<()> {
        // Staged and renamed, so that an interrupted installation is never taken for a whole one.
        let work = tempfile::tempdir_in(CACHE)?;
        let staged = work.path().join("staged");
        match source {
            Source::DebianInstalled(package) => return self.apt_install(package),
            Source::DebianUnpacked(package) => {
                on_host(self.apt_get()?.args(["download", package]).current_dir(work.path()))?;
                let archive = fs::read_dir(work.path())?.next().context("apt-get downloaded nothing")??;
                on_host(Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(&staged))?;
            }
            Source::Conda(packages) => {
                let mut create = Command::new("micromamba");
                create.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
                on_host(create.arg("--relocate-prefix").arg(home).arg("--prefix").arg(&staged).args(*packages))?;
            }
            Source::Download { base, file, checksums } => {
                if which("curl").is_none() {
                    eprintln!("testbed: curl is missing; installing it with apt-get");
                    self.apt_install("curl")?;
                }
                download(tool, base, file, checksums, &staged.join("bin"))?;
            }
        }
        if home.exists() {
            fs::remove_dir_all(home)?;
        }
        Ok(fs::rename(staged, home)?)
    }

    fn apt_install(&mut self, package: &str) -> Result<()> {
        on_host(self.apt_get()?.args(["install", "--yes", "--no-install-recommends", package])).map(drop)
    }

    fn apt_get(&mut self) -> Result<Command> {
        if !self.has_package_lists {
            on_host(Command::new("apt-get").arg("update"))?;
            self.has_package_lists = true;
        }
        let mut command = Command::new("apt-get");
        // Ubuntu's needrestart would otherwise restart the host's services after any installation.
        command.env("DEBIAN_FRONTEND", "noninteractive").env("NEEDRESTART_SUSPEND", "1");
        Ok(command)
    }
}

fn download(tool: &Tool, base: &str, file: &str, checksums: &str, bin: &Path) -> Result<()> {
    let fetch_checked = |file: &str| {
        let url = |name: &str| format!("{base}/{name}").replace("{arch}", go_arch());
        let content = fetch(&url(file))?;
        verify(&content, &fetch(&url(&checksums.replace("{file}", file)))?).with_context(|| url(file))?;
        anyhow::Ok(content)
    };
    fs::create_dir_all(bin)?;
    if !file.contains("{program}") {
        return extract(&fetch_checked(file)?, tool.programs, bin);
    }
    for program in tool.programs {
        fs::write(bin.join(program), fetch_checked(&file.replace("{program}", program))?)?;
        fs::set_permissions(bin.join(program), Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn fetch(url: &str) -> Result<Vec<u8>> {
    let options = ["--fail", "--silent", "--show-error", "--location", "--proto", "=https", "--retry", "3"];
    let output = Command::new("curl").args(options).arg(url).output().context("cannot run curl")?;
    ensure!(output.status.success(), "cannot download {url}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

fn verify(content: &[u8], checksums: &[u8]) -> Result<()> {
    let sum = sha256_hex(content);
    let is_listed = String::from_utf8_lossy(checksums).split_whitespace().any(|word| word == sum);
    ensure!(is_listed, "its SHA-256, {sum}, is not the published one");
    Ok(())
}

/// Takes `programs` out of a gzipped archive, from whichever of its directories they are in.
fn extract(archive: &[u8], programs: &[&str], bin: &Path) -> Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(program) = programs.iter().find(|program| path.ends_with(program))
            && entry.header().entry_type().is_file()
        {
            entry.unpack(bin.join(program))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};

    use super::*;

    #[test]
    fn only_the_published_content_passes() {
        let sums = b"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  abc.tar.gz\n";
        assert!(verify(b"abc", sums).is_ok());
        assert!(verify(b"abd", sums).is_err());
        assert!(verify(b"abc", b"").is_err());
    }

    #[test]
    fn only_the_programs_leave_an_archive() {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for path in ["release/etcd", "release/not-etcd"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(path.len() as u64);
            header.set_mode(0o755);
            archive.append_data(&mut header, path, path.as_bytes()).unwrap();
        }
        let bin = tempfile::tempdir().unwrap();
        extract(&archive.into_inner().unwrap().finish().unwrap(), &["etcd"], bin.path()).unwrap();
        assert_eq!(fs::read_dir(bin.path()).unwrap().count(), 1);
        assert_eq!(fs::read(bin.path().join("etcd")).unwrap(), b"release/etcd");
        assert!(super::super::is_executable(&bin.path().join("etcd")));
    }
}
