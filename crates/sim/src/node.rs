//! The simulated node's description and its containers' logs.

use std::sync::Arc;

use ferrolet_backend::{
    ByteStream, Capabilities, ContainerTarget, Health, LogOptions, NodeBackend, NodeDescription, Notifier, Result,
    api::{ContainerImage, Pod},
    async_trait, byte_stream,
    stats::{Detail, Summary},
};
use futures_util::{StreamExt, stream};

use crate::{Op, SimRuntime, world::owner};

#[async_trait]
impl NodeBackend for SimRuntime {
    async fn describe(&self) -> Result<NodeDescription> {
        self.apply((Op::Describe, "", ""), |world| {
            let listed = |name: &String| ContainerImage { names: Some(vec![name.clone()]), size_bytes: None };
            let mut node =
                NodeDescription { images: world.images.keys().map(listed).collect(), ..self.0.settings.node.clone() };
            node.system.boot_id = format!("{:x}-{}", world.epoch.as_millisecond(), world.reboots);
            Ok(node)
        })
        .await
    }

    fn capabilities(&self) -> Capabilities {
        self.0.settings.capabilities.clone()
    }

    fn connect(&self, notifier: Notifier) {
        *self.0.notifier.lock() = Some(notifier);
    }

    async fn ping(&self) -> Result<Health> {
        self.serve((Op::Ping, "", ""), async { Ok(self.0.health.lock().clone()) }).await
    }

    async fn set_pod_cidrs(&self, cidrs: &[String]) -> Result<()> {
        self.with(|world| cidrs.iter().find_map(|cidr| world.addresses.use_range(cidr)));
        Ok(())
    }

    async fn stats(&self, pods: &[Arc<Pod>], _: Detail) -> Result<Summary> {
        Ok(self.summary(pods))
    }

    async fn logs(&self, target: &ContainerTarget, options: &LogOptions) -> Result<ByteStream> {
        let text = self.apply((Op::Logs, owner(&target.id), &target.name), |world| {
            let epoch = world.epoch;
            let run = world.run(&target.id)?;
            let written = run.started.map(|started| epoch + started).filter(|at| options.since <= Some(*at));
            let Some(written) = written else { return Ok(String::new()) };
            let stamp = if options.timestamps { format!("{written:.9} ") } else { String::new() };
            let tail = options.tail_lines.and_then(|lines| lines.try_into().ok()).unwrap_or(usize::MAX);
            let lines = &run.script.output[run.script.output.len().saturating_sub(tail)..];
            Ok(lines.iter().map(|line| format!("{stamp}{line}\n")).collect())
        });
        let written = byte_stream(text.await?);
        if !options.follow {
            return Ok(written);
        }
        let (runtime, id) = (self.clone(), target.id.clone());
        Ok(Box::pin(written.chain(stream::pending().take_until(async move { runtime.ended(&id).await }))))
    }
}
