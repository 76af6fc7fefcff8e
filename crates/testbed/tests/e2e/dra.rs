//! Dynamic resource allocation, with the cluster's own scheduler and controllers.

use ferrolet_devices_stand_in::{Conduct, DraDriver};
use ferrolet_testbed::Agent;

use crate::{
    devices::{REGISTRY, resources_of},
    harness::*,
};

pub const CASES: &[Case] = &[
    case!(a_crashed_driver_loses_its_slices).slow(),
    case!(a_shared_claim_is_prepared_once),
    case!(a_pod_waits_for_its_driver_at_both_ends),
    case!(claims_outlive_agents_and_drivers).alone(),
];

const API: &str = "/apis/resource.k8s.io/v1";
const V1: &str = "v1.DRAPlugin";

fn start_driver(t: &Test, name: &str, service: &str) -> Result<DraDriver> {
    let driver = DraDriver::start(&t.cluster.path(REGISTRY), name, service)?;
    until("the driver to be registered", || Ok(driver.count("registered") > 0))?;
    Ok(driver)
}

/// Gives a driver its device class and CDI file, and the spec of a claim on two of its devices.
fn install(t: &Test, driver: &str) -> Result<Value> {
    let selector = json!({"cel": {"expression": format!("device.driver == '{driver}'")}});
    let class = json!({"metadata": {"name": driver}, "spec": {"selectors": [selector]}});
    t.api.create(&format!("{API}/deviceclasses"), &class)?;
    let parts =
        ["a", "b"].map(|part| json!({"name": part, "containerEdits": {"env": [format!("PART_{part}={part}")]}}));
    let cdi = json!({"cdiVersion": "0.5.0", "kind": format!("{driver}/part"), "devices": parts});
    t.cluster.write(&format!("/run/cdi/{driver}.json"), cdi.to_string())?;
    let requests = ["a", "b"].map(|name| json!({"name": name, "exactly": {"deviceClassName": driver}}));
    Ok(json!({"devices": {"requests": requests}}))
}

fn add(t: &Test, resource: &str, name: &str, spec: Value) -> Result<Value> {
    let object = json!({"metadata": {"name": name}, "spec": spec});
    t.api.create(&format!("{API}/namespaces/{}/{resource}", t.namespace), &object)
}

/// Publishes a driver's devices, unless they are, and gives the slice's path.
fn publish(t: &Test, driver: &str) -> Result<String> {
    let slice = format!("{API}/resourceslices/{driver}");
    if t.api.find(&slice)?.is_none() {
        let pool = json!({"name": "pool", "generation": 1, "resourceSliceCount": 1});
        let devices = ["a", "b", "c", "d"].map(|name| json!({"name": name}));
        let spec = json!({"driver": driver, "nodeName": NODE, "pool": pool, "devices": devices});
        t.api.create(&format!("{API}/resourceslices"), &json!({"metadata": {"name": driver}, "spec": spec}))?;
    }
    Ok(slice)
}

/// Has the scheduler place a pod whose claim `parts` comes from `source`.
fn schedule(t: &Test, driver: &str, name: &str, spec: Value, source: Value) -> Result<()> {
    let claims = [merge(json!({"name": "parts"}), source)];
    let pod = merge(pod(name, spec), json!({"spec": {"nodeName": null, "resourceClaims": claims}}));
    t.api.create(&t.path("pods"), &pod)?;
    // The stock kubelet deletes all slices some time after it starts, and a real driver puts its own back.
    until("the pod to be placed", || publish(t, driver).and_then(|_| Ok(t.get(name)?["spec"]["nodeName"] == NODE)))
}

fn claiming(request: Option<&str>) -> Value {
    json!({"resources": {"claims": [{"name": "parts", "request": request}]}})
}

/// The devices that the pod-resources API shows for a pod's first container.
fn parts_of(t: &Test, pod: &str) -> Result<Vec<String>> {
    let claims = resources_of(t, pod)?.swap_remove(0).dynamic_resources;
    let devices = claims.into_iter().flat_map(|claim| claim.claim_resources);
    // The stock kubelet shows each twice if it has prepared a claim again.
    let names: std::collections::BTreeSet<_> = devices.flat_map(|it| it.cdi_devices).map(|cdi| cdi.name).collect();
    Ok(names.into_iter().collect())
}

fn remove(t: &Test, pod: &str) -> Result<()> {
    t.delete(pod)?;
    t.wait_gone(pod)
}

fn a_shared_claim_is_prepared_once(t: &Test) -> Result<()> {
    const DRIVER: &str = "shared.example.com";
    let driver = start_driver(t, DRIVER, V1)?;
    add(t, "resourceclaims", "claim", install(t, DRIVER)?)?;
    for (name, request) in [("whole", None), ("half", Some("b"))] {
        schedule(t, DRIVER, name, sleeping(claiming(request)), json!({"resourceClaimName": "claim"}))?;
        t.wait_ready(name)?;
    }
    assert_eq!(parts_of(t, "whole")?, ["shared.example.com/part=a", "shared.example.com/part=b"]);
    // containerd takes CDI devices by default from version 2.
    if !text(&t.api.get(NODE_PATH)?["status"]["nodeInfo"]["containerRuntimeVersion"]).starts_with("containerd://1.") {
        assert_eq!([t.exec("whole", "echo $PART_a$PART_b")?, t.exec("half", "echo $PART_a$PART_b")?], ["ab", "b"]);
    }

    let intruder = json!({"resourceClaims": [{"name": "parts", "resourceClaimName": "unreserved"}]});
    add(t, "resourceclaims", "unreserved", json!({}))?;
    t.create("intruder", intruder)?;
    t.wait_event("intruder", "FailedPrepareDynamicResources", "not allowed to use ResourceClaim unreserved")?;

    remove(t, "whole")?;
    assert_eq!((driver.count("prepare claim"), driver.count("unprepare claim")), (1, 0));
    remove(t, "half")?;
    assert_eq!(driver.count("unprepare claim"), 1);
    Ok(())
}

fn a_pod_waits_for_its_driver_at_both_ends(t: &Test) -> Result<()> {
    const DRIVER: &str = "slow.example.com";
    let driver = start_driver(t, DRIVER, "v1beta1.DRAPlugin")?;
    let was_asked = |call: &str| until(call, || Ok(driver.calls().iter().any(|other| other.starts_with(call))));
    add(t, "resourceclaimtemplates", "template", json!({"spec": install(t, DRIVER)?}))?;
    driver.set_conduct(Conduct::Hangs);
    let spec = t.sharing(once(running(&await_file("end"), claiming(None))));
    schedule(t, DRIVER, "job", spec, json!({"resourceClaimTemplateName": "template"}))?;
    was_asked("prepare job-parts")?;
    t.let_the_agent_work()?;
    assert_eq!(t.runtime_containers(&t.get("job")?)?, [""; 0]);

    driver.set_conduct(Conduct::Proper);
    t.wait_ready("job")?;
    assert_eq!(parts_of(t, "job")?.len(), 2);
    driver.set_conduct(Conduct::Hangs);
    t.give("end")?;
    was_asked("unprepare job-parts")?;
    t.let_the_agent_work()?;
    assert_eq!(t.get("job")?["status"]["phase"], "Running");
    driver.set_conduct(Conduct::Proper);
    t.wait_phase("job", "Succeeded").map(drop)
}

fn a_crashed_driver_loses_its_slices(t: &Test) -> Result<()> {
    let (crashing, _lasting) =
        (start_driver(t, "crashing.example.com", V1)?, start_driver(t, "lasting.example.com", V1)?);
    t.let_the_agent_work()?;
    let (lost, kept) = (publish(t, "crashing.example.com")?, publish(t, "lasting.example.com")?);
    drop(crashing);
    t.api.wait_gone(&lost)?;
    t.api.get(&kept).map(drop)
}

fn claims_outlive_agents_and_drivers(t: &Test) -> Result<()> {
    const DRIVER: &str = "kept.example.com";
    let mut driver = start_driver(t, DRIVER, V1)?;
    let spec = install(t, DRIVER)?;
    let start = |name: &str| {
        add(t, "resourceclaims", name, spec.clone())?;
        schedule(t, DRIVER, name, sleeping(claiming(None)), json!({"resourceClaimName": name}))?;
        t.wait_ready(name)
    };
    // Each agent unprepares the claim that the one before it prepared.
    let mut before = start("pod-0")?;
    for (round, agent) in [t.agent, &Agent::stock(), t.agent].into_iter().enumerate() {
        drop(driver);
        t.cluster.start_agent(agent)?;
        driver = start_driver(t, DRIVER, V1)?;
        let (name, next) = (format!("pod-{round}"), start(&format!("pod-{}", round + 1))?);
        assert_eq!(instances(&t.wait_ready(&name)?), instances(&before));
        assert_eq!(parts_of(t, &name)?.len(), 2);
        remove(t, &name)?;
        assert_eq!(driver.count(&format!("unprepare {name}")), 1);
        before = next;
    }
    remove(t, "pod-3")
}
