//! Rotation, on real files under a real watch.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    time::{Duration, Instant},
};

use ferrolet_backend::Pressure;
use ferrolet_housekeeping::LogPolicy;
use ferrolet_storage::list_dir;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::rig::*;

const LIMIT: usize = 100;

struct Container {
    rig: Rig,
    directory: TempDir,
}

impl Container {
    fn new() -> Self {
        let container = Self { rig: Rig::new(&[]), directory: tempfile::tempdir().expect("a directory") };
        File::create(container.log()).expect("a log");
        container.rig.log_paths.lock().insert("id".into(), container.log());
        container.rig.live.set(&"pod".into(), vec![("id".into(), container.log())]);
        container
    }

    fn log(&self) -> PathBuf {
        self.directory.path().join("0.log")
    }

    fn write(&self, byte: u8, count: usize) {
        File::options()
            .append(true)
            .open(self.log())
            .and_then(|mut log| log.write_all(&vec![byte; count]))
            .expect("room");
    }

    /// The first byte and the size of each plain file, and `gz` for the others, in the order of their names.
    fn files(&self) -> String {
        let describe = |name: &String| match fs::read(self.directory.path().join(name)).unwrap_or_default() {
            _ if name.ends_with(".gz") => "gz".to_owned(),
            content => format!("{}{}", content.first().map_or('-', |byte| char::from(*byte)), content.len()),
        };
        list_dir(self.directory.path()).expect("a listing").iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    /// The kernel's notice takes real time, however the clock is paused.
    async fn wait_for(&self, files: &str) {
        let began = Instant::now();
        while self.files() != files {
            assert!(began.elapsed() < 60 * SECOND, "the files are {:?} and not {files:?}", self.files());
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// With a monitor interval of a year, so that only the watch can explain a rotation.
    async fn play(&self, script: impl Future<Output = ()>) -> usize {
        let mut settings = settings(&[]);
        settings.logs = Some(LogPolicy { max_bytes: LIMIT as u64, max_files: 3, longest_pause: 31_536_000 * SECOND });
        self.rig.play(&settings, Pressure::default(), script).await.len()
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_is_rotated_at_its_limit_and_compressed_when_it_calms() {
    let container = Container::new();
    let script = async {
        container.write(b'a', LIMIT - 1);
        sleep(60 * SECOND).await;
        assert_eq!(container.files(), "a99");
        container.write(b'a', 1);
        container.wait_for("-0 a100").await;
        container.write(b'b', LIMIT);
        container.wait_for("-0 a100 b100").await;
        container.write(b'c', LIMIT);
        container.wait_for("-0 b100 c100").await;
        container.wait_for("-0 gz c100").await;
    };
    assert_eq!(container.play(script).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_is_removed_is_made_again() {
    let container = Container::new();
    let script = async {
        sleep(60 * SECOND).await;
        fs::remove_file(container.log()).unwrap();
        container.wait_for("-0").await;
    };
    assert_eq!(container.play(script).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_cannot_be_reopened_keeps_its_place() {
    let container = Container::new();
    container.rig.world.send_modify(|world| world.refuses_reopen = true);
    container.write(b'a', LIMIT);
    assert_eq!(container.play(sleep(60 * SECOND)).await, 1);
    assert_eq!((container.files(), container.log().exists()), ("a100".into(), true));
}
