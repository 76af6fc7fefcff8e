//! Finds the programs that a cluster is made of, and installs those that are missing.

mod catalog;
mod install;

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail};

use self::catalog::{CNI_PLUGINS, DEBOOTSTRAP, PROMETHEUS, TOOLS, Tool};
use self::install::Installer;

/// Where installed programs are kept. Removing it undoes their installation.
pub(crate) const CACHE: &str = "/var/cache/ferrolet-testbed";
/// Searched after `PATH`, which may lack them: under `sudo` it is often the user's.
const USUAL_PLACES: [&str; 5] = ["/usr/sbin", "/sbin", "/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

pub(crate) struct Tools {
    programs: Vec<PathBuf>,
    pub(crate) cni_plugins: PathBuf,
}

impl Tools {
    pub(crate) fn ensure() -> Result<Self> {
        let _lock = lock_cache()?;
        let mut installer = Installer::default();
        let mut programs = Vec::new();
        for tool in TOOLS {
            let directory = provide(tool, &mut installer)?;
            programs.extend(tool.programs.iter().map(|program| directory.join(program)));
        }
        Ok(Self { programs, cni_plugins: provide(&CNI_PLUGINS, &mut installer)? })
    }

    /// Makes `directory` hold a link to each program, to head the node's `PATH`.
    pub(crate) fn link_into(&self, directory: &Path) -> Result<()> {
        fs::create_dir(directory)?;
        for program in &self.programs {
            symlink(program, directory.join(program.file_name().context("a program has no name")?))?;
        }
        Ok(())
    }
}

/// The program that builds a guest, which no other cluster needs.
pub(crate) fn debootstrap() -> Result<PathBuf> {
    let _lock = lock_cache()?;
    Ok(provide(&DEBOOTSTRAP, &mut Installer::default())?.join("debootstrap"))
}

/// The path of Prometheus. It is no part of a cluster, and is installed when it is first asked for.
pub fn prometheus() -> Result<PathBuf> {
    let _lock = lock_cache()?;
    Ok(provide(&PROMETHEUS, &mut Installer::default())?.join("prometheus"))
}

fn lock_cache() -> Result<File> {
    fs::create_dir_all(CACHE).with_context(|| format!("cannot create {CACHE}"))?;
    let lock = File::create(Path::new(CACHE).join("lock"))?;
    lock.lock()?;
    Ok(lock)
}

/// The directory that holds the tool's programs.
fn provide(tool: &Tool, installer: &mut Installer) -> Result<PathBuf> {
    let home = Path::new(CACHE).join(tool.name);
    if let Some(directory) = find(tool, &home) {
        return Ok(directory);
    }
    for source in tool.sources.iter().filter(|source| source.is_available()) {
        eprintln!("testbed: {} is missing; installing it from {source}", tool.name);
        match installer.install(source, tool, &home).and_then(|()| find(tool, &home).context("it is still missing")) {
            Ok(directory) => return Ok(directory),
            Err(error) => eprintln!("testbed: that failed: {error:#}"),
        }
    }
    bail!("cannot install {}: put {} in one directory on PATH", tool.name, tool.programs.join(", "))
}

fn find(tool: &Tool, home: &Path) -> Option<PathBuf> {
    let installed = ["bin", "usr/bin", "usr/sbin", "usr/lib/cni"].map(|directory| home.join(directory));
    search_path().into_iter().chain(installed).find(|directory| {
        tool.programs.iter().all(|program| is_executable(&directory.join(program))) && (tool.suits)(directory)
    })
}

fn which(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|directory| directory.join(program)).find(|path| is_executable(path))
}

fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let absolute = env::split_paths(&path).filter_map(|directory| path::absolute(directory).ok());
    absolute.chain(USUAL_PLACES.map(PathBuf::from)).collect()
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

/// This machine's architecture, as Go, Kubernetes and image registries name it.
pub(crate) fn go_arch() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
