//! In-tree cloud volumes as the CSI volumes that stand for them (`csi-translation-lib`). The controller manager makes the
//! same translation, so handles must match to the letter.

use ferrolet_backend::{
    Error, OrEmpty, Result,
    api::{
        AzureFilePersistentVolumeSource, CSIPersistentVolumeSource, CinderPersistentVolumeSource, PersistentVolume,
        PersistentVolumeSpec, SecretReference, Volume,
    },
};

const ZONE_LABELS: [&str; 2] = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
const REGION_LABELS: [&str; 2] = ["failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"];
const AZURE_DISK: &str = "disk.csi.azure.com";
const AZURE_FILE: &str = "file.csi.azure.com";
const GCE: &str = "pd.csi.storage.gke.io";
const VSPHERE: &str = "csi.vsphere.vmware.com";

/// A persistent volume for an in-tree disk that a pod names itself; nothing for a volume of another kind.
pub(crate) fn inline(volume: &Volume, namespace: &str) -> Result<Option<PersistentVolume>> {
    let spec = PersistentVolumeSpec {
        aws_elastic_block_store: volume.aws_elastic_block_store.clone(),
        azure_disk: volume.azure_disk.clone(),
        azure_file: volume.azure_file.clone().map(|file| AzureFilePersistentVolumeSource {
            read_only: file.read_only,
            secret_name: file.secret_name,
            secret_namespace: Some(namespace.into()),
            share_name: file.share_name,
        }),
        cinder: volume.cinder.clone().map(|disk| CinderPersistentVolumeSource {
            fs_type: disk.fs_type,
            read_only: disk.read_only,
            secret_ref: None,
            volume_id: disk.volume_id,
        }),
        gce_persistent_disk: volume.gce_persistent_disk.clone(),
        portworx_volume: volume.portworx_volume.clone(),
        vsphere_volume: volume.vsphere_volume.clone(),
        ..Default::default()
    };
    let mut persistent = PersistentVolume::default();
    persistent.metadata.name = Some(volume.name.clone());
    let Some((csi, _)) = source(&persistent, &spec)? else { return Ok(None) };
    let CSIPersistentVolumeSource { driver, volume_handle, .. } = &csi;
    persistent.metadata.name = Some(match &**driver {
        AZURE_DISK | AZURE_FILE => volume_handle.clone(),
        GCE => format!("{driver}-{}", volume_handle.rsplit('/').next().unwrap_or_default()),
        _ => format!("{driver}-{volume_handle}"),
    });
    let mode = match csi.read_only {
        _ if driver == AZURE_FILE => "ReadWriteMany",
        Some(true) if driver == GCE || spec.portworx_volume.is_some() => "ReadOnlyMany",
        _ => "ReadWriteOnce",
    };
    persistent.spec =
        Some(PersistentVolumeSpec { csi: Some(csi), access_modes: Some(vec![mode.into()]), ..Default::default() });
    Ok(Some(persistent))
}

/// Gives an in-tree persistent volume a CSI source, and leaves any other alone.
pub(crate) fn translate(persistent: &mut PersistentVolume) -> Result<()> {
    let found = persistent.spec.as_ref().map(|spec| source(persistent, spec)).transpose()?.flatten();
    let (Some((csi, zone_key)), Some(spec)) = (found, &mut persistent.spec) else { return Ok(()) };
    if csi.driver == GCE {
        // The in-tree plugin took modes that a disk cannot have.
        let modes = spec.access_modes.or_empty();
        let only_read = !modes.is_empty() && modes.iter().all(|mode| mode == "ReadOnlyMany");
        spec.access_modes = Some(vec![if only_read { "ReadOnlyMany" } else { "ReadWriteOnce" }.into()]);
    }
    let region_key = if csi.driver == VSPHERE { "topology.csi.vmware.com/region" } else { REGION_LABELS[1] };
    let required = spec.node_affinity.iter_mut().flat_map(|affinity| &mut affinity.required);
    let terms = required.flat_map(|required| &mut required.node_selector_terms);
    for expression in terms.flat_map(|term| term.match_expressions.iter_mut().flatten()) {
        match zone_key {
            Some(key) if ZONE_LABELS.contains(&&*expression.key) => expression.key = key.into(),
            Some(_) if REGION_LABELS.contains(&&*expression.key) => expression.key = region_key.into(),
            _ => {}
        }
    }
    spec.csi = Some(csi);
    Ok(())
}

/// The CSI source, and the driver's label for zones if node affinity is to use that.
type Translation = (CSIPersistentVolumeSource, Option<&'static str>);

fn source(persistent: &PersistentVolume, spec: &PersistentVolumeSpec) -> Result<Option<Translation>> {
    let annotation = |key: &str| persistent.metadata.annotations.as_ref()?.get(key).cloned();
    Ok(Some(if let Some(disk) = &spec.aws_elastic_block_store {
        let partition = Some(disk.partition.unwrap_or_default().to_string());
        let csi = csi(
            "ebs.csi.aws.com",
            ebs_handle(&disk.volume_id)?,
            &disk.fs_type,
            disk.read_only,
            &[("partition", partition)],
        );
        (csi, Some("topology.ebs.csi.aws.com/zone"))
    } else if let Some(disk) = &spec.gce_persistent_disk {
        let partition = disk.partition.filter(|number| *number != 0).map(|number| number.to_string());
        let handle = format!("projects/UNSPECIFIED/{}/disks/{}", gce_location(persistent)?, disk.pd_name);
        let attributes = [("partition", Some(partition.unwrap_or_default()))];
        (csi(GCE, &handle, &disk.fs_type, disk.read_only, &attributes), Some("topology.gke.io/zone"))
    } else if let Some(disk) = &spec.azure_disk {
        if let Some(kind) = disk.kind.as_ref().filter(|kind| !kind.eq_ignore_ascii_case("Managed")) {
            return Err(Error::failed(format!("an Azure disk of kind {kind} has no CSI driver; only Managed has")));
        }
        let attributes = [
            ("kind", Some("Managed".into())),
            ("cachingmode", disk.caching_mode.clone()),
            ("fstype", disk.fs_type.clone()),
        ];
        (csi(AZURE_DISK, &disk.disk_uri, &disk.fs_type, disk.read_only, &attributes), None)
    } else if let Some(file) = &spec.azure_file {
        let namespace = file.secret_namespace.clone().or_else(|| spec.claim_ref.as_ref()?.namespace.clone());
        let namespace = namespace.ok_or_else(|| Error::failed("the Azure file share's secret has no namespace"))?;
        let named =
            file.secret_name.split_once("azure-storage-account-").and_then(|(_, rest)| rest.rsplit_once("-secret"));
        let account = named.map(|(account, _)| account).filter(|it| !it.is_empty()).unwrap_or(&file.secret_name);
        let group = annotation("kubernetes.io/azure-file-resource-group").unwrap_or_default();
        let name = persistent.metadata.name.as_deref().unwrap_or_default();
        let handle = [&group, account, &file.share_name, name, &namespace].join("#");
        let mut csi = csi(AZURE_FILE, &handle, &None, file.read_only, &[("sharename", Some(file.share_name.clone()))]);
        csi.node_stage_secret_ref =
            Some(SecretReference { name: Some(file.secret_name.clone()), namespace: Some(namespace) });
        (csi, None)
    } else if let Some(disk) = &spec.cinder {
        let csi = csi("cinder.csi.openstack.org", &disk.volume_id, &disk.fs_type, disk.read_only, &[]);
        (csi, Some("topology.cinder.csi.openstack.org/zone"))
    } else if let Some(disk) = &spec.vsphere_volume {
        let attributes = [("storagepolicyname", disk.storage_policy_name.clone())];
        (csi(VSPHERE, &disk.volume_path, &disk.fs_type, None, &attributes), Some("topology.csi.vmware.com/zone"))
    } else if let Some(disk) = &spec.portworx_volume {
        let (name, namespace) =
            (annotation("openstorage.io/auth-secret-name"), annotation("openstorage.io/auth-secret-namespace"));
        let secret = (name.is_some() && namespace.is_some()).then_some(SecretReference { name, namespace });
        let mut csi = csi("pxd.portworx.com", &disk.volume_id, &disk.fs_type, disk.read_only, &[]);
        (csi.node_stage_secret_ref, csi.node_publish_secret_ref) = (secret.clone(), secret.clone());
        csi.node_expand_secret_ref = secret;
        (csi, None)
    } else {
        return Ok(None);
    }))
}

fn csi(
    driver: &str,
    handle: &str,
    fs_type: &Option<String>,
    read_only: Option<bool>,
    attributes: &[(&str, Option<String>)],
) -> CSIPersistentVolumeSource {
    let attributes = attributes.iter().filter_map(|(key, value)| Some(((*key).to_owned(), value.clone()?)));
    CSIPersistentVolumeSource {
        driver: driver.into(),
        volume_handle: handle.into(),
        fs_type: fs_type.clone(),
        read_only,
        volume_attributes: Some(attributes.collect()),
        ..Default::default()
    }
}

/// The ID is bare, or `aws://<zone>/<id>`.
fn ebs_handle(id: &str) -> Result<&str> {
    let Some(rest) = id.strip_prefix("aws://") else { return Ok(id) };
    let handle = rest.split_once('/').map(|(_, path)| path.trim_matches('/'));
    let handle = handle.filter(|handle| handle.starts_with("vol-") && !handle.contains('/'));
    handle.ok_or_else(|| Error::failed(format!("{id:?} is not the ID of an EBS volume")))
}

/// A disk in several zones is a regional one.
fn gce_location(persistent: &PersistentVolume) -> Result<String> {
    let label = |key: &&str| persistent.metadata.labels.as_ref()?.get(*key).filter(|zones| !zones.is_empty());
    let zones = ZONE_LABELS.iter().find_map(label).map_or("UNSPECIFIED", String::as_str);
    if !zones.contains("__") {
        return Ok(format!("zones/{zones}"));
    }
    let mut regions = zones.split("__").map(|zone| Some(zone.rsplit_once('-')?.0));
    let region = regions.next().flatten().filter(|first| regions.all(|other| other == Some(*first)));
    region
        .map(|region| format!("regions/{region}"))
        .ok_or_else(|| Error::failed(format!("zones {zones} are not of one region")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn a_pods_disk_gets_the_name_and_handle_that_the_controller_gives_it() {
        let gce = "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d";
        let share = json!({"secretName": "azure-storage-account-acct-secret", "shareName": "s"});
        for (kind, source, name, handle) in [
            ("awsElasticBlockStore", json!({"volumeID": "aws://eu-1a/vol-1"}), "ebs.csi.aws.com-vol-1", "vol-1"),
            ("gcePersistentDisk", json!({"pdName": "d"}), "pd.csi.storage.gke.io-d", gce),
            ("azureDisk", json!({"diskURI": "/s/d", "kind": "Managed"}), "/s/d", "/s/d"),
            ("azureFile", share, "#acct#s#v#ns", "#acct#s#v#ns"),
            ("cinder", json!({"volumeID": "1"}), "cinder.csi.openstack.org-1", "1"),
            ("vsphereVolume", json!({"volumePath": "[a] b"}), "csi.vsphere.vmware.com-[a] b", "[a] b"),
            ("portworxVolume", json!({"volumeID": "1"}), "pxd.portworx.com-1", "1"),
        ] {
            let found = inline(&object(json!({"name": "v", kind: source})), "ns").unwrap().unwrap();
            assert_eq!(
                (&*found.metadata.name.unwrap(), &*found.spec.unwrap().csi.unwrap().volume_handle),
                (name, handle)
            );
        }
        assert_eq!(inline(&object(json!({"emptyDir": {}})), "ns"), Ok(None));
        assert!(inline(&object(json!({"awsElasticBlockStore": {"volumeID": "aws://z/a/vol-1"}})), "ns").is_err());
    }

    #[test]
    fn a_regional_disk_follows_its_drivers_zones() {
        let term = json!({"matchExpressions": [{"key": ZONE_LABELS[0], "operator": "In"}]});
        let mut persistent: PersistentVolume = object(json!({
            "metadata": {"labels": {ZONE_LABELS[1]: "eu-west1-a__eu-west1-b"}},
            "spec": {
                "gcePersistentDisk": {"pdName": "d"},
                "accessModes": ["ReadWriteMany", "ReadOnlyMany"],
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            },
        }));
        translate(&mut persistent).unwrap();
        let spec = json!(persistent.spec);
        assert_eq!(spec["csi"]["volumeHandle"], "projects/UNSPECIFIED/regions/eu-west1/disks/d");
        assert_eq!(spec["accessModes"], json!(["ReadWriteOnce"]));
        assert_eq!(
            spec["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["key"],
            "topology.gke.io/zone"
        );
    }
}
