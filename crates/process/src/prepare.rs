//! Turns a container's spec into a run on the disk and a request to the supervisor. All of it blocks.

use std::{
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use ferrolet_backend::{ContainerSpec, Error, PodExt, Result};
use ferrolet_storage::{During, FileError, make_dirs};
use ferrolet_supervisor::{Start, Streams};

use crate::{
    ProcessSettings,
    container::{Bind, Confinement, Plan, View},
    helper,
    isolation::{self, SCRATCH},
    run::{Record, Run},
};

/// A container's home, and its working directory unless it names another.
const HOME: &str = "/tmp";

pub(crate) fn runs_dir(settings: &ProcessSettings) -> PathBuf {
    settings.state_dir.join("runs")
}

pub(crate) fn prepare(
    spec: &ContainerSpec,
    settings: &ProcessSettings,
    user: Option<u32>,
    namespaces: bool,
) -> Result<(Run, Start)> {
    let run = Run::new(&runs_dir(settings), &format!("{:032x}", fastrand::u128(..)), Record::new(spec, user));
    let write = || -> Result<Start> {
        make_dirs(&run.dir)?;
        // A run that fails to start has an empty log instead of none.
        File::create(run.log()).during("create", &run.log())?;
        let view = namespaces.then(|| view(spec, settings, &run, user)).transpose()?;
        let working_dir = spec.container.working_dir.as_deref().filter(|dir| !dir.is_empty()).unwrap_or(HOME);
        let plan = Plan {
            dir: run.dir.clone(),
            confinement: Confinement { user, view },
            command: [&spec.process.command[..], &spec.process.args].concat(),
            env: environment(spec, settings),
            working_dir: Path::new("/").join(working_dir),
            terminal: run.record.terminal,
        };
        let streams = Streams {
            input: run.record.input(),
            log: run.log(),
            log_file_bytes: settings.log_limits.file_bytes,
            log_files: settings.log_limits.files,
        };
        let plan = serde_json::to_string(&plan).map_err(Error::failed)?;
        run.store()?;
        Ok(Start { dir: run.dir.clone(), subcommand: helper::CONTAIN.into(), plan, streams })
    };
    // What cannot be erased now is found at the agent's next start.
    let start = write().inspect_err(|_| drop(run.erase()))?;
    Ok((run, start))
}

/// The pod's own variables come last, and win.
fn environment(spec: &ContainerSpec, settings: &ProcessSettings) -> Vec<(String, Vec<u8>)> {
    let pod = &spec.sandbox.pod;
    let host_name = pod.spec().hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(pod.name());
    let defaults =
        [("PATH", settings.search_path.as_bytes()), ("HOME", HOME.as_bytes()), ("HOSTNAME", host_name.as_bytes())];
    defaults
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()))
        .chain(spec.process.env.iter().cloned())
        .collect()
}

fn view(spec: &ContainerSpec, settings: &ProcessSettings, run: &Run, user: Option<u32>) -> Result<View, FileError> {
    let bind = |source: &Path, target: &str, read_only| Bind {
        source: source.into(),
        target: Path::new("/").join(target),
        read_only,
    };
    let mut scratch = Vec::new();
    for (index, target) in SCRATCH.into_iter().enumerate() {
        let source = run.dir.join(format!("scratch-{index}"));
        let open_to_all = || fs::set_permissions(&source, Permissions::from_mode(0o1777));
        fs::create_dir(&source).and_then(|()| open_to_all()).during("create", &source)?;
        scratch.push(bind(&source, target, false));
    }
    let mut volumes: Vec<_> =
        spec.mounts.iter().map(|mount| bind(&mount.host_path, &mount.declared.mount_path, mount.read_only)).collect();
    if let Some(target) = spec.container.termination_message_path.as_deref().filter(|path| !path.is_empty()) {
        let source = run.message_file();
        File::create(&source).and_then(|_| chown(&source, user, user)).during("create", &source)?;
        volumes.push(bind(&source, target, false));
    }
    isolation::view(settings, scratch, volumes)
}
