use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ferrolet_cri::api::*;
use ferrolet_linux::cgroups::CgroupDriver;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Host, Image, Inputs, Joined, PodFiles, capabilities::Capabilities, exec_process, users::Accounts};

struct Case {
    directory: TempDir,
    host: Host,
    container: ContainerConfig,
    security: LinuxContainerSecurityContext,
    resources: LinuxContainerResources,
    volumes: Vec<String>,
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn entry<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry[key] == value).unwrap_or(&Value::Null)
}

impl Case {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir_all(directory.path().join("rootfs/etc")).unwrap();
        let host = Host {
            driver: CgroupDriver::Systemd,
            unified: true,
            limits_huge_pages: false,
            capabilities: Capabilities::from_bits(u64::MAX),
            lowest_oom_score: 0,
            open_files: 1024,
            apparmor: Default::default(),
            selinux: true,
            cdi_dirs: ["static", "dynamic"].map(|name| directory.path().join(name)).into(),
        };
        let (container, security, resources, volumes) = Default::default();
        Self { directory, host, container, security, resources, volumes }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn spec(&self) -> Result<Value, String> {
        let linux = LinuxContainerConfig {
            resources: Some(self.resources.clone()),
            security_context: Some(self.security.clone()),
        };
        let pod = LinuxPodSandboxConfig { cgroup_parent: "/k.slice/k-pod.slice".into(), ..Default::default() };
        let (entrypoint, cmd, env) = (words("entry"), words("cmd"), words("PATH=/bin A=image"));
        let inputs = Inputs {
            id: "id",
            sandbox: &PodSandboxConfig { hostname: "web".into(), linux: Some(pod), ..Default::default() },
            container: &ContainerConfig { linux: Some(linux), ..self.container.clone() },
            image: Image { entrypoint: &entrypoint, cmd: &cmd, env: &env, volumes: &self.volumes, ..Image::default() },
            rootfs: &self.path("rootfs"),
            pod_files: &PodFiles::at(Path::new("/pod")),
            namespaces: Joined { net: Some(Path::new("/pod/net")), ..Joined::default() },
            scratch: &self.path("scratch"),
        };
        let bundle = self.host.bundle(&inputs).map_err(|error| error.to_string())?;
        assert_eq!(bundle.cgroup, "/k.slice/k-pod.slice/ferrolet-id.scope");
        Ok(serde_json::from_slice(&bundle.config).unwrap())
    }
}

#[test]
fn only_privilege_lifts_the_confinement() {
    let mut case = Case::new();
    case.container.annotations.insert("run.oci.handler".into(), "wasm".into());
    case.security.masked_paths = words("/proc/kcore");
    case.security.seccomp = Some(SecurityProfile::default());
    let view = |case: &Case| {
        let spec = case.spec().unwrap();
        assert!(spec["annotations"]["run.oci.handler"].is_null());
        json!([
            spec["process"]["capabilities"]["bounding"].as_array().unwrap().len(),
            spec["linux"]["maskedPaths"],
            spec["linux"]["resources"]["devices"][0]["allow"],
            spec["linux"]["seccomp"]["defaultAction"],
            entry(&spec["mounts"], "destination", "/sys")["options"][3],
            entry(&spec["linux"]["namespaces"], "type", "cgroup").is_object(),
            entry(&spec["linux"]["devices"], "path", "/dev/null")["minor"],
        ])
    };
    assert_eq!(view(&case), json!([14, ["/proc/kcore"], false, "SCMP_ACT_ERRNO", "ro", true, null]));
    case.security.privileged = true;
    assert_eq!(view(&case), json!([41, [], true, null, "rw", false, 3]));
}

#[test]
fn capabilities_are_added_and_dropped_and_open_their_calls() {
    for (add, drop, held, may_mount) in [
        ("net_admin", "ALL", "CAP_NET_ADMIN", false),
        ("SYS_ADMIN KILL CAP_BPF", "all CAP_KILL", "CAP_SYS_ADMIN", true),
        ("ALL", "ALL", "", false),
    ] {
        let mut case = Case::new();
        case.security.capabilities = Some(Capability { add_capabilities: words(add), drop_capabilities: words(drop) });
        case.security.seccomp = Some(SecurityProfile::default());
        let spec = case.spec().unwrap();
        assert_eq!(spec["process"]["capabilities"]["effective"], json!(words(held)));
        let allowed = spec["linux"]["seccomp"]["syscalls"][0]["names"].as_array().unwrap();
        assert_eq!(["read", "mount", "keyctl"].map(|call| allowed.contains(&call.into())), [true, may_mount, false]);
    }
}

#[test]
fn the_default_filter_knows_new_calls_and_keeps_out_two_socket_families() {
    let mut case = Case::new();
    case.security.seccomp = Some(SecurityProfile::default());
    let rules = case.spec().unwrap()["linux"]["seccomp"]["syscalls"].take();
    let allows = |call: &str, argument: u64| {
        let holds = |condition: &Value| match (condition["op"].as_str().unwrap(), condition["value"].as_u64().unwrap())
        {
            ("SCMP_CMP_LT", value) => argument < value,
            ("SCMP_CMP_EQ", value) => argument == value,
            ("SCMP_CMP_NE", value) => argument != value,
            ("SCMP_CMP_GT", value) => argument > value,
            (other, _) => panic!("{other}"),
        };
        let mut own = rules.as_array().unwrap().iter().filter(|rule| rule["action"] == "SCMP_ACT_ALLOW");
        own.any(|rule| {
            rule["names"].as_array().unwrap().contains(&call.into())
                && rule["args"].as_array().into_iter().flatten().all(holds)
        })
    };
    assert_eq!(Vec::from_iter((0..46).filter(|family| !allows("socket", *family))), [38, 40]);
    for call in ["mseal", "getxattrat", "statmount", "lsm_get_self_attr", "uretprobe"] {
        assert!(allows(call, 0), "{call}");
    }
}

#[test]
fn the_container_overrides_its_image_and_exec_inherits_from_it() {
    let mut case = Case::new();
    for (command, args, expected) in [("", "", "entry cmd"), ("", "a", "entry a"), ("c", "", "c"), ("c", "a", "c a")] {
        (case.container.command, case.container.args) = (words(command), words(args));
        assert_eq!(case.spec().unwrap()["process"]["args"], json!(words(expected)));
    }
    case.container.envs = vec![KeyValue { key: "A".into(), value: b"pod".into() }];
    let spec = case.spec().unwrap();
    let exec: Value =
        serde_json::from_slice(&exec_process(spec.to_string().as_bytes(), &words("sh"), true).unwrap()).unwrap();
    assert_eq!(exec["env"], json!(words("PATH=/bin HOSTNAME=web HOME=/ A=pod TERM=xterm")));
    assert_eq!((&exec["args"], &exec["capabilities"]), (&json!(["sh"]), &spec["process"]["capabilities"]));
}

#[test]
fn users_and_groups_come_from_the_context_and_then_the_image() {
    let accounts =
        Accounts { passwd: "root:x:0:0\n#\nbroken\nweb:x:33:34::/:\n", group: "web:x:34:\nlogs:x:4:a,web\n" };
    for (name, uid, gid, strict, image, expected) in [
        ("", None, None, false, "", Some((0, vec![0, 9]))),
        ("web", None, None, false, "web", Some((33, vec![34, 9, 4]))),
        ("", Some(33), Some(9), true, "", Some((33, vec![9]))),
        ("", Some(50), None, false, "50:logs", Some((50, vec![4, 9]))),
        ("", Some(51), None, false, "50:logs", Some((51, vec![0, 9]))),
        ("nobody", None, None, false, "", None),
        ("", Some(1 << 32), None, false, "", None),
        ("", Some(-1), None, false, "", None),
    ] {
        let security = LinuxContainerSecurityContext {
            run_as_username: name.into(),
            run_as_user: uid.map(Into::into),
            run_as_group: gid.map(Into::into),
            supplemental_groups: vec![9],
            supplemental_groups_policy: strict.into(),
            ..Default::default()
        };
        let user = accounts.user(&security, image).ok();
        assert_eq!(user.map(|user| (user.uid, user.additional_gids)), expected, "{name} {uid:?}");
    }
}

#[test]
fn an_images_links_stay_inside_it() {
    let mut case = Case::new();
    case.security.run_as_username = "web".into();
    case.write("passwd", "web:x:1:1");
    symlink("../../passwd", case.path("rootfs/etc/passwd")).unwrap();
    assert_eq!(case.spec().unwrap_err(), r#"the image has no user "web" in /etc/passwd"#);
    case.write("rootfs/passwd", "web:x:2:2");
    assert_eq!(case.spec().unwrap()["process"]["user"]["uid"], 2);

    symlink("/etc", case.path("rootfs/data")).unwrap();
    case.volumes = words("/data");
    let spec = case.spec().unwrap();
    assert_eq!(entry(&spec["mounts"], "destination", "/data")["source"], json!(case.path("rootfs/etc")));
    fs::create_dir(case.path("rootfs/etc/group")).unwrap();
    assert!(case.spec().unwrap_err().contains("/etc/group is not a file"));
}

#[test]
fn volumes_replace_defaults_and_follow_their_parents() {
    let mut case = Case::new();
    let host_path = case.path("new").to_str().unwrap().to_owned();
    let volume = |path: &str| Mount { container_path: path.into(), host_path: host_path.clone(), ..Default::default() };
    let recursive = Mount { readonly: true, recursive_read_only: true, ..volume("/a/b/") };
    case.container.mounts = vec![recursive, volume("/a"), volume("/dev"), volume("/etc/./resolv.conf")];
    let mounts = case.spec().unwrap()["mounts"].take();
    let order: Vec<_> = mounts.as_array().unwrap().iter().map(|mount| mount["destination"].as_str().unwrap()).collect();
    assert_eq!(order, words("/proc /sys /a /dev /etc/hostname /dev/shm /a/b /etc/resolv.conf /sys/fs/cgroup"));
    assert_eq!(entry(&mounts, "destination", "/a/b")["options"], json!(words("rbind rprivate ro rro")));
    assert!(case.path("new").is_dir());
}

#[test]
fn limits_name_only_what_is_set_and_what_the_machine_has() {
    let mut case = Case::new();
    let update = |case: &Case| serde_json::from_slice::<Value>(&case.host.resources(&case.resources)).unwrap();
    case.resources.cpuset_cpus = "1-2".into();
    case.resources.hugepage_limits = vec![HugepageLimit { page_size: "2MB".into(), limit: 0 }];
    assert_eq!(update(&case), json!({"cpu": {"cpus": "1-2"}}));
    (case.resources.memory_limit_in_bytes, case.resources.oom_score_adj) = (1 << 20, -997);
    case.resources.unified.insert("memory.oom.group".into(), "1".into());
    let spec = case.spec().unwrap();
    assert_eq!(spec["linux"]["resources"]["memory"], json!({"limit": 1 << 20}));
    assert_eq!(spec["linux"]["cgroupsPath"], "k-pod.slice:ferrolet:id");
    assert_eq!(spec["process"]["oomScoreAdj"], 0);
    assert!(update(&case)["unified"].is_object());
    case.host.unified = false;
    assert!(update(&case)["unified"].is_null());
}

#[test]
fn confinement_that_cannot_be_given_is_refused() {
    let local = |path: &Path| SecurityProfile {
        profile_type: ProfileType::Localhost.into(),
        localhost_ref: path.to_str().unwrap().into(),
    };
    let mut case = Case::new();
    case.security.seccomp = Some(local(&case.path("profile")));
    assert!(case.spec().unwrap_err().starts_with("cannot load the seccomp profile"));
    case.write("profile", "{}");
    assert!(case.spec().unwrap_err().ends_with("has no defaultAction"));
    case.write("profile", r#"{"defaultAction": "SCMP_ACT_LOG"}"#);
    assert_eq!(case.spec().unwrap()["linux"]["seccomp"], json!({"defaultAction": "SCMP_ACT_LOG"}));
    case.security.apparmor = Some(SecurityProfile::default());
    assert!(case.spec().unwrap_err().ends_with("AppArmor is not enabled on the node"));
    case.security.selinux_options = Some(SelinuxOption { level: "s0".into(), ..Default::default() });
    assert!(case.spec().unwrap_err().ends_with("seLinuxOptions"));
}

#[test]
fn cdi_devices_bring_their_edits() {
    let mut case = Case::new();
    let file = "kind: a.io/gpu
containerEdits: {env: [A=vendor], hooks: [{hookName: createContainer, path: /hook}]}
devices:
- name: '0'
  containerEdits:
    deviceNodes: [{path: /dev/gpu, hostPath: /dev/zero, permissions: rw}]
    mounts: [{hostPath: /lib, containerPath: /gpu, options: [bind]}]
- {name: '1', containerEdits: {additionalGids: [44]}}";
    case.write("static/old.json", r#"{"kind": "a.io/gpu", "devices": [{"name": "0"}]}"#);
    case.write("dynamic/a.yaml", file);
    case.write("dynamic/broken.yaml", "kind: [");
    case.container.cdi_devices = vec![CdiDevice { name: "a.io/gpu=0".into() }];
    case.container.annotations.insert("cdi.k8s.io/a".into(), "a.io/gpu=1,a.io/gpu=0".into());
    let spec = case.spec().unwrap();
    assert_eq!(spec["process"]["env"][3], "A=vendor");
    assert_eq!(spec["process"]["user"]["additionalGids"], json!([0, 44]));
    assert_eq!(spec["hooks"], json!({"createContainer": [{"path": "/hook", "args": []}]}));
    assert_eq!(entry(&spec["mounts"], "destination", "/gpu")["source"], "/lib");
    let rule = json!({"allow": true, "type": "c", "major": 1, "minor": 5, "access": "rw"});
    assert_eq!(spec["linux"]["resources"]["devices"], json!([{"allow": false, "access": "rwm"}, rule]));

    case.write("dynamic/b.yaml", file);
    assert!(case.spec().unwrap_err().contains("is in both"));
    case.container.cdi_devices[0].name = "a.io/gpu=2".into();
    assert!(case.spec().unwrap_err().contains("broken.yaml"));
}
