//! A pod as interLink wants it: with its variables spelled out, and its files in objects that travel beside it.

use ferrolet_backend::{
    Error, OrEmpty, PodExt, Process, ResolvedPod, Result, VolumeFile,
    api::{
        ConfigMap, ConfigMapVolumeSource, Container, EnvVar, KeyToPath, Pod, PodStatus, ProjectedVolumeSource, Secret,
        SecretVolumeSource, Volume,
    },
};
use ferrolet_rules::admission::is_token_volume;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::Serialize;

use crate::{Mode, REFUSED, client::encode};

const DEFAULT_MODE: u32 = 0o644;

/// The files of one volume, in an object that bears the volume's name.
enum Carrier {
    ConfigMap(ConfigMap),
    Projected(ConfigMap),
    Secret(Secret),
}

#[derive(Default)]
struct Carriers<'a> {
    config_maps: Vec<&'a ConfigMap>,
    projected: Vec<&'a ConfigMap>,
    secrets: Vec<&'a Secret>,
}

impl<'a> Carriers<'a> {
    fn sort(all: &'a [(String, Carrier)], wanted: &dyn Fn(&str) -> bool) -> Self {
        let mut sorted = Self::default();
        for (_, carrier) in all.iter().filter(|(volume, _)| wanted(volume)) {
            match carrier {
                Carrier::ConfigMap(map) => sorted.config_maps.push(map),
                Carrier::Projected(map) => sorted.projected.push(map),
                Carrier::Secret(secret) => sorted.secrets.push(secret),
            }
        }
        sorted
    }
}

/// The two hops spell nearly the same names differently.
#[derive(Serialize)]
#[serde(untagged)]
enum Request<'a> {
    Api {
        pod: &'a Pod,
        configmaps: Vec<&'a ConfigMap>,
        secrets: Vec<&'a Secret>,
        projectedvolumesmaps: Vec<&'a ConfigMap>,
        #[serde(rename = "jobscriptURL")]
        job_script_url: &'a str,
    },
    Plugin {
        pod: &'a Pod,
        container: Vec<Mounted<'a>>,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Mounted<'a> {
    name: &'a str,
    config_maps: Vec<&'a ConfigMap>,
    projectedvolumemaps: Vec<&'a ConfigMap>,
    secrets: Vec<&'a Secret>,
    empty_dirs: [&'a str; 0],
}

/// The pod for a call that only names it. An API server asks its plugin again only about pods that have not ended.
pub(crate) fn mention(pod: &Pod) -> Pod {
    let status = PodStatus { phase: Some("Pending".into()), ..PodStatus::default() };
    let metadata = ObjectMeta { managed_fields: None, ..pod.metadata.clone() };
    Pod { metadata, spec: Some(pod.spec().clone()), status: Some(status) }
}

/// The body of a create call.
pub(crate) fn body(mode: Mode, resolved: &ResolvedPod) -> Result<Vec<u8>> {
    let mut pod = mention(&resolved.pod);
    let spec = pod.spec.get_or_insert_default();
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        if let Some(process) = resolved.processes.get(&container.name) {
            spell_out(container, process)?;
        }
    }
    let mut carriers = Vec::new();
    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|volume| resolved.pod.declared_containers().any(|container| mounts(container, &volume.name)));
        for volume in volumes {
            if let Some(files) = resolved.files.get(&volume.name) {
                carriers.push((volume.name.clone(), carry(resolved.pod.namespace(), volume, files)));
            }
        }
    }

    let request = match mode {
        Mode::Api => {
            let Carriers { config_maps, projected, secrets } = Carriers::sort(&carriers, &|_| true);
            Request::Api {
                pod: &pod,
                configmaps: config_maps,
                secrets,
                projectedvolumesmaps: projected,
                job_script_url: "",
            }
        }
        Mode::Plugin => {
            let container = pod.declared_containers().map(|container| {
                let Carriers { config_maps, projected, secrets } =
                    Carriers::sort(&carriers, &|name| mounts(container, name));
                Mounted { name: &container.name, config_maps, projectedvolumemaps: projected, secrets, empty_dirs: [] }
            });
            Request::Plugin { pod: &pod, container: container.collect() }
        }
    };
    Ok(encode(&request))
}

fn mounts(container: &Container, volume: &str) -> bool {
    container.volume_mounts.or_empty().iter().any(|mount| mount.name == volume)
}

fn spell_out(container: &mut Container, process: &Process) -> Result<()> {
    let variable = |(name, value): &(String, Vec<u8>)| {
        let not_text =
            |_| Error::rejected(REFUSED, format!("variable {name} is not UTF-8, which interLink cannot carry"));
        Ok(EnvVar {
            name: name.clone(),
            value: Some(String::from_utf8(value.clone()).map_err(not_text)?),
            value_from: None,
        })
    };
    (container.env, container.env_from) = (Some(process.env.iter().map(variable).collect::<Result<_>>()?), None);
    let words = |words: &[String]| (!words.is_empty()).then(|| words.to_vec());
    (container.command, container.args) = (words(&process.command), words(&process.args));
    for (mount, path) in container.volume_mounts.iter_mut().flatten().zip(&process.sub_paths) {
        (mount.sub_path, mount.sub_path_expr) = ((!path.is_empty()).then(|| path.clone()), None);
    }
    Ok(())
}

/// Points `volume` at an object whose keys are the files' paths, which also suits a plugin that ignores `items`.
/// Plugins ignore `binaryData` too, and the Python SDK drops projected volumes, so those travel as Secrets. Only the
/// service account's volume stays projected: a plugin that runs pods in another cluster may mount its own there.
fn carry(namespace: &str, volume: &mut Volume, files: &[VolumeFile]) -> Carrier {
    let name = volume.name.clone();
    let metadata = ObjectMeta { name: Some(name.clone()), namespace: Some(namespace.into()), ..ObjectMeta::default() };
    let common = files.first().map_or(DEFAULT_MODE, |file| file.mode);
    let item = |file: &VolumeFile| KeyToPath {
        key: file.path.clone(),
        path: file.path.clone(),
        mode: Some(file.mode.cast_signed()),
    };
    let items = files.iter().any(|file| file.mode != common).then(|| files.iter().map(item).collect());
    let default_mode = Some(common.cast_signed());

    let text = files.iter().map(|file| Some((file.path.clone(), str::from_utf8(&file.data).ok()?.to_owned())));
    let text = text
        .collect::<Option<_>>()
        .filter(|_| volume.secret.is_none() && (volume.projected.is_none() || is_token_volume(volume)));
    let declared = std::mem::replace(volume, Volume { name: name.clone(), ..Volume::default() });
    match (text, declared.projected) {
        (data @ Some(_), Some(projected)) => {
            volume.projected =
                Some(ProjectedVolumeSource { default_mode: projected.default_mode.or(default_mode), ..projected });
            Carrier::Projected(ConfigMap { metadata, data, ..ConfigMap::default() })
        }
        (data @ Some(_), None) => {
            volume.config_map = Some(ConfigMapVolumeSource { name, default_mode, items, optional: None });
            Carrier::ConfigMap(ConfigMap { metadata, data, ..ConfigMap::default() })
        }
        (None, _) => {
            volume.secret = Some(SecretVolumeSource { secret_name: Some(name), default_mode, items, optional: None });
            let data = Some(files.iter().map(|file| (file.path.clone(), ByteString(file.data.to_vec()))).collect());
            Carrier::Secret(Secret { metadata, data, ..Secret::default() })
        }
    }
}
