//! The node's network configuration, as libcni reads it. Functions block.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ferrolet_storage::list_dir;
use serde_json::{Map, Value};

/// The versions of the specification that a list may choose from, oldest first.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// Where the configuration and the plugins are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// The first file here, by name, defines the pods' network.
    pub config_dir: PathBuf,
    /// Searched in order.
    pub plugin_dirs: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        let plugin_dirs = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"].map(PathBuf::from).into();
        Self { config_dir: "/etc/cni/net.d".into(), plugin_dirs }
    }
}

/// One plugin's configuration, with the network's name and version.
pub type Plugin = Map<String, Value>;

impl Settings {
    /// The program of a plugin.
    pub fn find(&self, plugin: &str) -> Result<PathBuf, String> {
        let paths = self.plugin_dirs.iter().map(|directory| directory.join(plugin));
        paths
            .filter(|_| !plugin.contains('/'))
            .find(|path| path.is_file())
            .ok_or_else(|| format!("the CNI plugin {plugin:?} is not in {}", self.search_path().replace(':', " or ")))
    }

    pub(crate) fn search_path(&self) -> String {
        self.plugin_dirs.iter().map(|directory| directory.to_string_lossy()).collect::<Vec<_>>().join(":")
    }

    /// The chain of plugins, all of which are installed.
    pub(crate) fn load(&self) -> Result<Vec<Plugin>, String> {
        let first = files(&self.config_dir, &["conf", "conflist", "json"])?.into_iter().next();
        let path = first.ok_or_else(|| format!("no network configuration in {}", self.config_dir.display()))?;
        let chain = self.chain(&path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        chain.iter().try_for_each(|plugin| self.find(type_of(plugin)).map(drop))?;
        Ok(chain)
    }

    fn chain(&self, path: &Path) -> Result<Vec<Plugin>, String> {
        let network = read(path)?;
        let name = network.get("name").and_then(Value::as_str).filter(|name| is_network_name(name));
        let name = name.ok_or("the network has no valid name")?;
        let mut chain = Vec::new();
        if path.extension().is_some_and(|extension| extension == "conflist") {
            for plugin in network.get("plugins").and_then(Value::as_array).into_iter().flatten() {
                chain.push(plugin.as_object().ok_or("a plugin is not an object")?.clone());
            }
            if network.get("loadOnlyInlinedPlugins") != Some(&Value::Bool(true)) {
                let directory = self.config_dir.join(name);
                for path in if directory.is_dir() { files(&directory, &["conf"])? } else { Vec::new() } {
                    chain.push(read(&path).map_err(|cause| format!("{}: {cause}", path.display()))?);
                }
            }
        } else {
            chain.push(network.clone());
        }
        if chain.is_empty() || chain.iter().any(|plugin| type_of(plugin).is_empty()) {
            return Err("the network needs at least one plugin, and each plugin a type".into());
        }
        for plugin in &mut chain {
            plugin.insert("name".into(), name.into());
            plugin.insert("cniVersion".into(), version(&network).into());
        }
        Ok(chain)
    }
}

/// The newest known version that the network offers. Any other is for the plugins to refuse.
fn version(network: &Plugin) -> &str {
    let stated = network.get("cniVersion").and_then(Value::as_str).unwrap_or_default();
    let others = network.get("cniVersions").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let offered = |known: &&str| *known == stated || others.iter().any(|other| other == known);
    VERSIONS.into_iter().rfind(offered).unwrap_or(stated)
}

pub fn type_of(plugin: &Plugin) -> &str {
    plugin.get("type").and_then(Value::as_str).unwrap_or_default()
}

/// Whether the plugin asks for an argument of the pod's.
pub fn wants(plugin: &Plugin, capability: &str) -> bool {
    plugin.get("capabilities").is_some_and(|declared| declared[capability] == true)
}

fn is_network_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn files(directory: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>, String> {
    let names = list_dir(directory).map_err(|error| error.to_string())?.into_iter();
    let names = names.filter(|name| name.rsplit_once('.').is_some_and(|(_, found)| extensions.contains(&found)));
    Ok(names.map(|name| directory.join(name)).filter(|path| path.is_file()).collect())
}

fn read(path: &Path) -> Result<Plugin, String> {
    match serde_json::from_slice(&fs::read(path).map_err(|error| error.to_string())?) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("not a JSON object".into()),
        Err(error) => Err(error.to_string()),
    }
}
