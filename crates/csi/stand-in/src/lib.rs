//! A CSI driver for tests, run on the node as `PROGRAM csi-driver NAME DIRECTORY ABILITY...`. It registers itself.
//!
//! A volume is `DIRECTORY/volumes/<handle>`, staged and published with bind mounts. Each call on a volume is appended to
//! `DIRECTORY/calls` as a line of JSON. While `DIRECTORY/<fault>-<method>` exists, the method has that fault: `hang`,
//! `nonsense`, `refuse` or `crash`.

mod volumes;

use std::{env, fs, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use ferrolet_csi::api::*;
use ferrolet_grpc::{Call, Router, Status};
use ferrolet_plugins::api as registration;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};
use tokio::net::UnixListener;

struct Driver {
    name: String,
    directory: PathBuf,
    /// Open loop devices, which the kernel takes back when this process ends.
    devices: Mutex<Vec<fs::File>>,
}

/// Serves for ever if this process's arguments ask for the driver.
pub fn run_if_asked() -> Option<Result<()>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [command, name, directory, abilities @ ..] = &arguments[..] else { return None };
    let driver = Arc::new(Driver { name: name.clone(), directory: directory.into(), devices: Mutex::default() });
    (command == "csi-driver").then(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(driver.serve(abilities))
    })
}

impl Driver {
    async fn serve(self: Arc<Self>, abilities: &[String]) -> Result<()> {
        let capability = |name: &String| NodeServiceCapability {
            rpc: Ability::from_str_name(name).map(|ability| Rpc { ability: ability.into() }),
        };
        let capabilities = NodeGetCapabilitiesResponse { capabilities: abilities.iter().map(capability).collect() };
        let plugin = registration::PluginInfo {
            r#type: "CSIPlugin".into(),
            name: self.name.clone(),
            endpoint: String::new(),
            supported_versions: vec!["1.0.0".into()],
        };
        let node = NodeGetInfoResponse {
            node_id: "the-node".into(),
            max_volumes_per_node: 20,
            accessible_topology: Some(Topology { segments: [(format!("{}/zone", self.name), "east".into())].into() }),
        };
        let mut router = Router::default()
            .unary(move |_: registration::InfoRequest| std::future::ready(Ok(plugin.clone())))
            .unary(async |_: registration::RegistrationStatus| Ok(registration::Empty {}))
            .unary(move |_: NodeGetInfoRequest| std::future::ready(Ok(node.clone())))
            .unary(move |_: NodeGetCapabilitiesRequest| std::future::ready(Ok(capabilities.clone())))
            .unary(async |_: NodeGetVolumeStatsRequest| {
                let usage =
                    |unit: Unit, used, total| VolumeUsage { available: total - used, total, used, unit: unit.into() };
                Ok(NodeGetVolumeStatsResponse {
                    usage: vec![usage(Unit::Bytes, 300, 1000), usage(Unit::Inodes, 3, 10)],
                })
            });
        router = self.add(router, volumes::describe_stage, Self::stage);
        router = self.add(router, volumes::describe_publish, Self::publish);
        router = self.add(
            router,
            |_| json!({}),
            |_, call: NodeUnstageVolumeRequest| volumes::unmount(&call.staging_target_path),
        );
        router = self.add(router, |_| json!({}), |_, call| volumes::unpublish(&call));
        router = self.add(router, volumes::describe_expand, |_, _| Ok(()));

        let socket = PathBuf::from(format!("/var/lib/kubelet/plugins_registry/{}.sock", self.name));
        if socket.exists() {
            fs::remove_file(&socket)?;
        }
        router.serve(UnixListener::bind(socket)?).await;
        Ok(())
    }

    /// Adds a method that is logged, and can be given faults.
    fn add<C: Call<Answer = Empty> + Default + 'static>(
        self: &Arc<Self>,
        router: Router,
        describe: fn(&C) -> Value,
        act: fn(&Self, C) -> Result<()>,
    ) -> Router {
        let (driver, method) = (self.clone(), C::PATH.rsplit('/').next().unwrap_or_default());
        router.encoded(C::PATH, move |request| {
            let driver = driver.clone();
            let answer = async move {
                let request = C::decode(request)?;
                let mut line = describe(&request);
                line["method"] = json!(method);
                let mut log = fs::File::options().append(true).create(true).open(driver.directory.join("calls"))?;
                log.write_all(format!("{line}\n").as_bytes())?;

                let has = |fault: &str| driver.directory.join(format!("{fault}-{method}")).exists();
                while has("hang") {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                anyhow::ensure!(!has("refuse"), "refused on request");
                if has("nonsense") {
                    return Ok(vec![0xff; 3]);
                }
                act(&driver, request)?;
                if has("crash") {
                    std::process::exit(1);
                }
                Ok(Empty {}.encode_to_vec())
            };
            stream::once(async { answer.await.map_err(|error| Status::internal(format!("{error:#}"))) }).boxed()
        })
    }
}
