//! The part of the OCI runtime specification that is written. Nothing implements `Debug`, since environments hold
//! secrets.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ferrolet_cri::api;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec<'a> {
    pub oci_version: &'static str,
    pub process: Process,
    pub root: Root<'a>,
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub hooks: BTreeMap<String, Vec<Hook>>,
    pub annotations: BTreeMap<String, String>,
    pub linux: Linux<'a>,
}

#[derive(Serialize)]
pub struct Root<'a> {
    pub path: &'a Path,
    pub readonly: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub terminal: bool,
    pub user: User,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub capabilities: CapabilitySets,
    pub rlimits: [Rlimit; 1],
    pub no_new_privileges: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub apparmor_profile: Option<String>,
    pub oom_score_adj: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub additional_gids: Vec<u32>,
    #[serde(skip)]
    pub home: String,
}

/// Nothing is inheritable or ambient, so a user other than root keeps none past `execve`.
#[derive(Serialize)]
pub struct CapabilitySets {
    pub bounding: Vec<String>,
    pub effective: Vec<String>,
    pub permitted: Vec<String>,
}

#[derive(Serialize)]
pub struct Rlimit {
    pub r#type: &'static str,
    pub hard: u64,
    pub soft: u64,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub destination: PathBuf,
    pub r#type: String,
    pub source: PathBuf,
    pub options: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uid_mappings: Vec<IdMapping>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gid_mappings: Vec<IdMapping>,
}

#[derive(Serialize)]
pub struct IdMapping {
    #[serde(rename = "containerID")]
    container_id: u32,
    #[serde(rename = "hostID")]
    host_id: u32,
    size: u32,
}

pub fn id_mappings(runs: &[api::IdMapping]) -> Vec<IdMapping> {
    runs.iter()
        .map(|run| IdMapping { container_id: run.container_id, host_id: run.host_id, size: run.length })
        .collect()
}

/// CDI files have the same fields, beside the name of the stage.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hook {
    #[serde(rename = "hookName", skip_serializing)]
    pub stage: String,
    pub path: String,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Linux<'a> {
    pub namespaces: Vec<Namespace<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uid_mappings: Vec<IdMapping>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gid_mappings: Vec<IdMapping>,
    pub devices: Vec<Device>,
    pub cgroups_path: String,
    pub resources: Resources<'a>,
    pub rootfs_propagation: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seccomp: Option<Value>,
    pub masked_paths: &'a [String],
    pub readonly_paths: &'a [String],
}

#[derive(Serialize)]
pub struct Namespace<'a> {
    pub r#type: &'static str,
    /// Without one, the namespace is new.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<&'a Path>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub path: PathBuf,
    pub r#type: char,
    pub major: u32,
    pub minor: u32,
    pub file_mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// With no type and numbers, it is about every device.
#[derive(Default, Serialize)]
pub struct DeviceRule {
    pub allow: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<char>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
    pub access: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Resources<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<DeviceRule>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    pub cpu: Cpu<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hugepage_limits: Vec<HugepageLimit<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unified: Option<&'a BTreeMap<String, String>>,
}

#[derive(Serialize)]
pub struct Memory {
    pub limit: i64,
    /// Memory and swap together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<i64>,
}

#[derive(Serialize)]
pub struct Cpu<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shares: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub period: Option<i64>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub cpus: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub mems: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HugepageLimit<'a> {
    pub page_size: &'a str,
    pub limit: u64,
}
