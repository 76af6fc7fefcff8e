//! A store in a directory of its own, with calls that block.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fmt::Debug,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use ferrolet_backend::RegistryCredentials;
use ferrolet_images::{Image, LowerDirs, PullSettings, Result, Store};
use rustix::{
    mount::{MountFlags, UnmountFlags, mount, unmount},
    thread::{UnshareFlags, unshare_unsafe},
};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::builder::{Built, oci_archive};

pub const ROOM: &str = env!("CARGO_TARGET_TMPDIR");
const PATIENCE: Duration = Duration::from_secs(120);

pub fn system_authority() -> PathBuf {
    Path::new(ROOM).join("system.pem")
}

pub struct Fixture {
    pub store: Store,
    pub runtime: Runtime,
    dir: TempDir,
}

/// A tree in brief: each path, and `dir MODE`, `-> TARGET` or a file's text.
pub type Listing = BTreeMap<String, String>;

impl Fixture {
    pub fn new() -> Self {
        Self::stalling_after(PATIENCE)
    }

    pub fn stalling_after(stall_timeout: Duration) -> Self {
        let dir = tempfile::tempdir_in(ROOM).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let registries = dir.path().join("registries.yaml");
        let settings = PullSettings { registries, stall_timeout, retry_delay: Duration::ZERO };
        let store = runtime.block_on(Store::open(&dir.path().join("store"))).unwrap().with_settings(settings);
        Self { store, runtime, dir }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    pub fn run<T>(&self, call: impl Future<Output = Result<T>>) -> T {
        self.runtime.block_on(call).unwrap()
    }

    pub fn pull(&self, name: &str) -> Result<Image> {
        self.pull_as(name, None)
    }

    pub fn pull_as(&self, name: &str, login: Option<&RegistryCredentials>) -> Result<Image> {
        self.runtime.block_on(self.store.pull(name, login, &|_| {}))
    }

    pub fn import(&self, archive: &[u8], name: Option<&str>) -> Result<Vec<Image>> {
        fs::write(self.path("archive"), archive).unwrap();
        self.runtime.block_on(self.store.import(fs::File::open(self.path("archive")).unwrap(), name))
    }

    pub fn unpack(&self, layers: &[Vec<u8>]) -> Result<Image> {
        let image = Built::new(layers);
        Ok(self.import(&oci_archive(&[image.descriptor()], &image.parts()), None)?.remove(0))
    }

    pub fn find(&self, name: &str) -> Option<Image> {
        self.run(self.store.find(name))
    }

    pub fn names_in(&self, part: &str) -> Vec<String> {
        ferrolet_storage::list_dir(&self.store.dir().join(part)).unwrap()
    }

    /// Waits until the children have cleaned up after themselves.
    pub fn settle(&self) {
        let is_synced = |layer: &String| self.store.dir().join("layers").join(layer).join("synced").exists();
        wait_until("the store is at rest", || {
            self.names_in("scratch").is_empty() && self.names_in("layers").iter().all(is_synced)
        });
    }

    #[track_caller]
    pub fn assert_empty(&self) {
        for part in ["images", "layers", "scratch"] {
            assert_eq!(self.names_in(part), [""; 0], "in {part}");
        }
    }

    /// Looks at the layers as a container would.
    #[expect(unsafe_code, reason = "a thread needs its own working directory to mount by relative paths")]
    pub fn mounted<T>(&self, lower: &LowerDirs, look: impl FnOnce(&Path) -> T) -> T {
        let own = tempfile::tempdir_in(self.dir.path()).unwrap();
        let [root, upper, work] = ["root", "upper", "work"].map(|name| own.path().join(name));
        [&root, &upper, &work].into_iter().try_for_each(fs::create_dir).unwrap();
        let options =
            format!("lowerdir={},upperdir={},workdir={}", lower.dirs.join(":"), upper.display(), work.display());
        let mount = || {
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::FS) }.unwrap();
            rustix::process::chdir(&lower.base).unwrap();
            mount("overlay", &root, "overlay", MountFlags::empty(), &*CString::new(options).unwrap()).unwrap();
        };
        std::thread::scope(|scope| drop(scope.spawn(mount)));
        let seen = look(&root);
        unmount(&root, UnmountFlags::DETACH).unwrap();
        seen
    }

    pub fn files(&self, image: &Image) -> Listing {
        self.mounted(&image.lower, list)
    }
}

pub fn list(root: &Path) -> Listing {
    let (mut listing, mut ahead) = (Listing::new(), vec![root.to_owned()]);
    while let Some(dir) = ahead.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            let brief = if metadata.is_dir() {
                ahead.push(path.clone());
                format!("dir {:o}", metadata.mode() & 0o7777)
            } else if metadata.is_symlink() {
                format!("-> {}", path.read_link().unwrap().display())
            } else {
                String::from_utf8_lossy(&fs::read(&path).unwrap()).into()
            };
            listing.insert(path.strip_prefix(root).unwrap().display().to_string(), brief);
        }
    }
    listing
}

pub fn listing(entries: &[(&str, &str)]) -> Listing {
    entries.iter().map(|&(path, brief)| (path.into(), brief.into())).collect()
}

/// Gives the message.
#[track_caller]
pub fn assert_fails(outcome: Result<impl Debug>, part: &str) -> String {
    let message = outcome.expect_err(part).to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
    message
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
