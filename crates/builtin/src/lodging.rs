//! Giving a helper a cgroup of its own. Whoever stops the agent may kill all that is in the agent's.

use std::{fs, path::Path};

use ferrolet_backend::{Error, Result, error_chain};
use ferrolet_linux::cgroups::CgroupMount;
use ferrolet_storage::{During, blocking};
use ferrolet_supervisor::Lodging;
use ferrolet_systemd::Slices;

/// The hierarchies of cgroup v1 that account for a process or may be used to kill it.
const HIERARCHIES: [&str; 8] = ["blkio", "cpu", "cpuacct", "freezer", "memory", "pids", "systemd", "unified"];

pub fn of_supervisor(cgroups: CgroupMount) -> Lodging {
    Box::new(move |pid| {
        let cgroups = cgroups.clone();
        Box::pin(async move {
            // The scope of an earlier supervisor lasts for as long as anything that it started is in it.
            let (parent, name) = match Path::new("/run/systemd/system").is_dir() {
                true => ("/system.slice", format!("supervisor-{pid}")),
                false => ("", "supervisor".into()),
            };
            if let Err(error) = lodge(&cgroups, parent, &name, pid).await {
                tracing::warn!(%error, "the supervisor stays in the agent's cgroup, and may be stopped with it");
            }
        })
    })
}

/// Moves a process to a new cgroup, which is a scope if `parent` is a slice.
pub async fn lodge(cgroups: &CgroupMount, parent: &str, name: &str, pid: u32) -> Result<()> {
    if let Some(slice) = parent.rsplit('/').next().filter(|last| last.ends_with(".slice")) {
        let (systemd, scope) = (Slices::default(), format!("ferrolet-{name}.scope"));
        return systemd.start_scope(&scope, slice, pid).await.map_err(|error| Error::failed(error_chain(&error)));
    }
    let (cgroups, cgroup) = (cgroups.clone(), format!("{parent}/ferrolet-{name}"));
    blocking(move || {
        let hierarchies = if cgroups.is_unified() { &HIERARCHIES[..1] } else { &HIERARCHIES };
        for hierarchy in hierarchies.iter().filter(|hierarchy| cgroups.directory(hierarchy, "").is_dir()) {
            let directory = cgroups.directory(hierarchy, &cgroup);
            let enter = || fs::write(directory.join("cgroup.procs"), pid.to_string());
            fs::create_dir_all(&directory).and_then(|()| enter()).during("move a process to", &directory)?;
        }
        Ok(())
    })
    .await
}
