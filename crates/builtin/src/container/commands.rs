//! Commands in a running container, for clients, probes and hooks.

use std::{fs, io, path::PathBuf, sync::Arc};

use ferrolet_backend::{Result, async_trait};
use ferrolet_storage::{During, remove_tree};
use ferrolet_supervisor::{
    PROCESS_FILE,
    records::publish,
    streams::{Exec, Execution, Executor},
};
use serde_json::{Value, json};

use super::Container;
use crate::Core;

pub struct Commands {
    core: Arc<Core>,
    container: Arc<Container>,
}

impl Core {
    pub(crate) fn commands(self: &Arc<Self>, id: &str) -> Result<Commands> {
        Ok(Commands { core: self.clone(), container: self.running(id)? })
    }
}

/// The few files of one start. They are in memory, and go with the bundle at the latest.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_tree(&self.0).ok();
    }
}

#[async_trait]
impl Executor for Commands {
    async fn start(&self, Exec { command, terminal }: Exec) -> io::Result<Execution> {
        let (core, container, config) = (&self.core, &*self.container, self.container.config_file());
        let config = fs::read(&config).during("read", &config)?;
        let mut process =
            ferrolet_oci::exec_process(&config, &command, terminal.is_some()).map_err(io::Error::other)?;
        if let Some((width, height)) = terminal {
            let mut sized: Value = serde_json::from_slice(&process)?;
            sized["consoleSize"] = json!({"width": width, "height": height});
            process = serde_json::to_vec(&sized)?;
        }
        let scratch = Scratch(container.home.run.join(format!("exec-{:016x}", fastrand::u64(..))));
        fs::create_dir(&scratch.0).during("create", &scratch.0)?;
        publish(&scratch.0.join(PROCESS_FILE), &process)?;

        // If the files went with a caller that gave up, the supervisor could not find the command to kill it.
        let (core, invocation) = (core.clone(), core.invocation(container, scratch.0.clone(), terminal.is_some()));
        tokio::spawn(async move {
            let _until_started = scratch;
            core.supervisor.exec(invocation).await
        })
        .await?
    }
}
