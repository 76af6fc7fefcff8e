use std::{fs, future::pending, path::Path, sync::Arc, time::Duration};

use ferrolet_backend::{Error, Result, async_trait};
use ferrolet_grpc::Router;
use tokio::{net::UnixListener, sync::mpsc, time::timeout};

use crate::{Handler, Plugin, Registry, Roster, api::*};

const LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Keeper(Roster<String>);

#[async_trait]
impl Handler for Keeper {
    async fn register(&self, plugin: &Arc<Plugin>) -> Result<()> {
        match &*plugin.name {
            "hangs" => pending().await,
            "bad" => return Err(Error::failed("a bad name")),
            _ => self.0.add(plugin, plugin.versions.concat()),
        }
        Ok(())
    }

    async fn deregister(&self, plugin: &Arc<Plugin>) {
        self.0.remove(plugin);
    }
}

impl Keeper {
    fn start(root: &Path) -> Arc<Self> {
        let (keeper, mut registry) = (Arc::new(Self::default()), Registry::default());
        registry.handle("Kept", keeper.clone());
        tokio::spawn(registry.watch(root).unwrap());
        keeper
    }

    async fn comes_to_hold(&self, versions: &[&str]) {
        let mut all = self.0.subscribe();
        timeout(LIMIT, all.wait_for(|all| all.iter().map(|(_, it)| it).eq(versions))).await.unwrap().unwrap();
    }
}

/// Starts a plugin, and returns the errors that it is told.
fn plug(root: &Path, socket: &str, kind: &str, name: &str, version: &str) -> mpsc::UnboundedReceiver<String> {
    let path = root.join("plugins_registry").join(socket);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let supported_versions = vec![version.into()];
    let info = PluginInfo { r#type: kind.into(), name: name.into(), endpoint: String::new(), supported_versions };
    let (tell, told) = mpsc::unbounded_channel();
    let router = Router::default().unary(move |_: InfoRequest| std::future::ready(Ok(info.clone()))).unary(
        move |status: RegistrationStatus| {
            assert_eq!(status.plugin_registered, status.error.is_empty());
            tell.send(status.error).ok();
            async { Ok(Empty {}) }
        },
    );
    tokio::spawn(router.serve(UnixListener::bind(path).unwrap()));
    told
}

#[tokio::test]
async fn the_latest_socket_of_a_name_is_used_while_it_lasts() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    plug(root, ".hidden", "Kept", "a", "hidden");
    plug(root, "old", "Kept", "a", "1");
    let keeper = Keeper::start(root);
    assert_eq!(timeout(LIMIT, keeper.0.wait("a")).await.unwrap(), "1");

    plug(root, "deep/down/new", "Kept", "a", "2");
    keeper.comes_to_hold(&["1", "2"]).await;
    assert_eq!(keeper.0.get("a").unwrap(), "2");

    plug(root, ".next", "Kept", "a", "3");
    fs::rename(root.join("plugins_registry/.next"), root.join("plugins_registry/deep/down/new")).unwrap();
    keeper.comes_to_hold(&["1", "3"]).await;

    fs::remove_dir_all(root.join("plugins_registry/deep")).unwrap();
    keeper.comes_to_hold(&["1"]).await;
    fs::remove_file(root.join("plugins_registry/old")).unwrap();
    keeper.comes_to_hold(&[]).await;
}

#[tokio::test]
async fn each_plugin_hears_its_outcome_whatever_the_others_do() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let _keeper = Keeper::start(root);
    let _mute = UnixListener::bind(root.join("plugins_registry/mute")).unwrap();
    plug(root, "hangs", "Kept", "hangs", "1");
    let cases =
        [("Kept", "bad", "a bad name"), ("Odd", "b", "this node takes no plugins of type \"Odd\""), ("Kept", "c", "")];
    for (kind, name, error) in cases {
        assert_eq!(timeout(LIMIT, plug(root, name, kind, name, "1").recv()).await.unwrap().unwrap(), error);
    }
}
