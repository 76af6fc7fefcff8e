//! The Container Device Interface: vendors' files that say what a named device adds to a container.
//!
//! Drivers write a file just before its container is made, so the files are read for each container that names a device.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ferrolet_cri::api::ContainerConfig;
use ferrolet_formats::document::{Document, decode};
use ferrolet_storage::{FileError, Result, clean_absolute, list_dir};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    devices::{self, Devices},
    spec::{Device, Hook, Mount, User},
};

const STAGES: [&str; 6] = ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    kind: String,
    devices: Vec<Named>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Named {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

/// What devices add to a container.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Edits {
    pub env: Vec<String>,
    device_nodes: Vec<Node>,
    hooks: Vec<Hook>,
    mounts: Vec<Bind>,
    pub additional_gids: Vec<u32>,
    intel_rdt: Value,
    net_devices: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    path: String,
    host_path: String,
    r#type: String,
    major: u32,
    minor: u32,
    file_mode: Option<u32>,
    permissions: String,
    uid: Option<u32>,
    gid: Option<u32>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Bind {
    host_path: String,
    container_path: String,
    r#type: String,
    options: Vec<String>,
}

/// A file, with the rank of its directory.
struct Found {
    rank: usize,
    path: PathBuf,
    file: File,
}

impl Edits {
    /// The edits of all devices that the container names, in its field or in older plugins' annotations.
    pub fn of(container: &ContainerConfig, directories: &[PathBuf]) -> Result<Self> {
        let annotated = container.annotations.iter().filter(|(key, _)| key.starts_with("cdi.k8s.io/"));
        let listed = container.cdi_devices.iter().map(|device| device.name.as_str());
        let names: Vec<_> = listed.chain(annotated.flat_map(|(_, names)| names.split(','))).collect();
        let mut edits = Self::default();
        if names.is_empty() {
            return Ok(edits);
        }
        let (mut used, mut unreadable) = (Vec::new(), String::new());
        let files = load(directories, &mut unreadable)?;
        for (_, name) in names.iter().enumerate().filter(|(index, name)| !names[..*index].contains(name)) {
            let refuse = |why: &str| FileError::Invalid(format!("CDI device {name:?} {why}"));
            let (found, device) = find(&files, name, &unreadable).map_err(|why| refuse(&why))?;
            if !used.contains(&&found.path) {
                used.push(&found.path);
                edits.append(&found.file.container_edits).map_err(refuse)?;
            }
            edits.append(&device.container_edits).map_err(refuse)?;
        }
        Ok(edits)
    }

    fn append(&mut self, more: &Self) -> Result<(), &'static str> {
        if !more.intel_rdt.is_null() || !more.net_devices.is_null() {
            return Err("needs intelRdt or netDevices, which the built-in runtime does not support");
        }
        if more.hooks.iter().any(|hook| !STAGES.contains(&hook.stage.as_str())) {
            return Err("has a hook with an unknown hookName");
        }
        self.env.extend_from_slice(&more.env);
        self.device_nodes.extend_from_slice(&more.device_nodes);
        self.hooks.extend_from_slice(&more.hooks);
        self.mounts.retain(|earlier| more.mounts.iter().all(|later| later.container_path != earlier.container_path));
        self.mounts.extend_from_slice(&more.mounts);
        self.additional_gids.extend(more.additional_gids.iter().filter(|gid| **gid != 0));
        Ok(())
    }

    /// A device file belongs to the container's user, unless the vendor says otherwise.
    pub fn add_devices(&self, devices: &mut Devices, user: &User) -> Result<()> {
        for node in &self.device_nodes {
            let (path, major, minor) = (clean_absolute(&node.path), node.major, node.minor);
            let stated = |r#type| Device { path: path.clone(), r#type, major, minor, file_mode: 0o666, uid: 0, gid: 0 };
            let source = if node.host_path.is_empty() { &node.path } else { &node.host_path };
            let mut device = match node.r#type.as_str() {
                "p" => stated('p'),
                "b" if major != 0 => stated('b'),
                "c" | "u" if major != 0 => stated('c'),
                _ => devices::at(Path::new(source), path.clone())?,
            };
            device.file_mode = node.file_mode.map_or(device.file_mode, |mode| mode & 0o777);
            (device.uid, device.gid) = (node.uid.unwrap_or(user.uid), node.gid.unwrap_or(user.gid));
            let access = match node.permissions.as_str() {
                "" => "rwm",
                "none" => "",
                access => access,
            };
            devices.add(device, access);
        }
        Ok(())
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let convert = |bind: &Bind| Mount {
            destination: clean_absolute(&bind.container_path),
            r#type: if bind.r#type.is_empty() { "none".into() } else { bind.r#type.clone() },
            source: bind.host_path.clone().into(),
            options: bind.options.clone(),
            ..Mount::default()
        };
        self.mounts.iter().map(convert).collect()
    }

    pub fn hooks(&self) -> BTreeMap<String, Vec<Hook>> {
        let mut stages = BTreeMap::<_, Vec<_>>::new();
        self.hooks.iter().for_each(|hook| stages.entry(hook.stage.clone()).or_default().push(hook.clone()));
        stages
    }
}

/// One vendor's broken file must not stop another's device, so it is only noted in `unreadable`.
fn load(directories: &[PathBuf], unreadable: &mut String) -> Result<Vec<Found>> {
    let mut files = Vec::new();
    for (rank, directory) in directories.iter().enumerate() {
        for name in list_dir(directory)?.iter().filter(|name| name.ends_with(".json") || name.ends_with(".yaml")) {
            let path = directory.join(name);
            let document = Document::read(&path).map_err(|error| error.to_string());
            match document.and_then(|document| decode(&document.value).map_err(|error| error.to_string())) {
                Ok(file) => files.push(Found { rank, path, file: file.value }),
                Err(cause) => *unreadable += &format!("; {}: {cause}", path.display()),
            }
        }
    }
    Ok(files)
}

fn find<'a>(files: &'a [Found], name: &str, unreadable: &str) -> Result<(&'a Found, &'a Named), String> {
    let (kind, name) = name.split_once('=').ok_or("is not of the form vendor/class=name")?;
    let of_kind = files.iter().rev().filter(|found| found.file.kind == kind);
    let mut matches =
        of_kind.filter_map(|found| Some((found, found.file.devices.iter().find(|device| device.name == name)?)));
    match (matches.next(), matches.next()) {
        (None, _) => Err(format!("is in no specification file{unreadable}")),
        (Some((one, _)), Some((other, _))) if one.rank == other.rank => {
            Err(format!("is in both {} and {}", other.path.display(), one.path.display()))
        }
        (Some(best), _) => Ok(best),
    }
}
