use ferrolet_api::fake::{Fault, Method};
use ferrolet_devices_stand_in::{Conduct, DraDriver};

use super::*;

const DRIVER: &str = "example.com";
const CLAIM: &str = "/apis/resource.k8s.io/v1/namespaces/ns/resourceclaims/claim";

fn claiming(name: &str, request: Option<&str>) -> Pod {
    let resources = json!({"claims": [{"name": "parts", "request": request}]});
    pod(name, resources, json!([{"name": "parts", "resourceClaimName": "claim"}]))
}

/// A machine with a claim that is reserved for the pods `one` and `two`.
fn machine() -> Machine {
    let machine = Machine::new();
    let allocation = json!({"devices": {"results": [{"driver": DRIVER}]}});
    machine
        .api
        .put(CLAIM, json!({"status": {"allocation": allocation, "reservedFor": [{"uid": "one"}, {"uid": "two"}]}}));
    machine
}

async fn plug(machine: &Machine) -> DraDriver {
    let driver = DraDriver::start(&machine.path("plugins_registry"), DRIVER, "v1.DRAPlugin").unwrap();
    until(|| driver.count("registered") > 0).await;
    driver
}

#[tokio::test]
async fn a_container_gets_the_devices_of_the_request_that_it_names() {
    let (machine, whole, half) = (machine(), claiming("one", None), claiming("two", Some("b")));
    let devices = machine.start();
    let driver = plug(&machine).await;
    let (whole, half) = tokio::join!(launch(&devices, &whole), launch(&devices, &half));
    assert_eq!(whole.unwrap().cdi_devices, ["example.com/part=a", "example.com/part=b"]);
    assert_eq!(half.unwrap().cdi_devices, ["example.com/part=b"]);
    let no_claim = pod("one", json!({}), Value::Null);
    assert!(launch(&devices, &no_claim).await.unwrap().cdi_devices.is_empty());

    tokio::try_join!(devices.unprepare("one"), devices.unprepare("two")).unwrap();
    assert_eq!(driver.calls(), ["registered", "prepare claim", "unprepare claim"]);
    assert!(machine.open().claim_users().is_empty());
}

#[tokio::test]
async fn a_pod_that_may_not_go_on_holds_nothing() {
    let machine = machine();
    let devices = machine.start();
    let mut templated = pod("one", json!({}), json!([{"name": "parts", "resourceClaimTemplateName": "template"}]));
    assert_fails(launch(&devices, &templated).await, "has not been created yet");
    let made = json!({"resourceClaimStatuses": [{"name": "parts", "resourceClaimName": "claim"}]});
    templated.status = serde_json::from_value(made).unwrap();
    assert_fails(launch(&devices, &templated).await, "was not created for this pod");
    assert_fails(launch(&devices, &claiming("three", None)).await, "not reserved for it");
    assert_fails(launch(&devices, &claiming("one", None)).await, "DRA driver example.com is not registered");
    assert!(devices.claim_users().is_empty());
}

#[tokio::test]
async fn a_claim_stays_on_record_until_its_driver_has_undone_it() {
    let machine = machine();
    let devices = machine.start();
    let driver = plug(&machine).await;
    for (conduct, cause) in [(Conduct::Refuses, "out of order"), (Conduct::SaysNothing, "leaves the claim out")] {
        driver.set_conduct(conduct);
        assert_fails(launch(&devices, &claiming("one", None)).await, cause);
        assert_fails(devices.unprepare("one").await, cause);
        assert_eq!(machine.open().claim_users(), ["one".into()]);
    }
    driver.set_conduct(Conduct::Proper);
    devices.unprepare("one").await.unwrap();
    assert!(machine.open().claim_users().is_empty());
}

#[tokio::test]
async fn only_a_pod_that_has_stopped_needs_its_driver_after_a_restart() {
    let (machine, pod) = (machine(), claiming("one", Some("a")));
    let devices = machine.start();
    let driver = plug(&machine).await;
    launch(&devices, &pod).await.unwrap();
    drop(driver);

    let devices = machine.start();
    assert_fails(launch(&devices, &pod).await, "is not registered");
    machine.run(&pod);
    machine.api.set_faults(|_| Fault::Hang);
    assert_eq!(launch(&devices, &pod).await.unwrap().cdi_devices, ["example.com/part=a"]);
}

#[tokio::test]
async fn a_container_that_has_ended_restarts_without_the_api_server() {
    let (machine, pod) = (machine(), claiming("one", Some("a")));
    let devices = machine.start();
    let _driver = plug(&machine).await;
    launch(&devices, &pod).await.unwrap();
    machine.api.delete(CLAIM, None).unwrap();
    assert_eq!(launch(&devices, &pod).await.unwrap().cdi_devices, ["example.com/part=a"]);
}

/// Lets a minute pass, and counts the deletions so far.
async fn deletions_within_a_minute(machine: &Machine) -> usize {
    for _ in 0..60 {
        skip(1).await;
        sleep(Duration::from_millis(1)).await;
    }
    machine.api.calls().iter().filter(|call| call.method == Method::DELETE).count()
}

#[tokio::test]
async fn slices_are_left_alone_until_there_is_a_sign_of_a_driver() {
    let machine = machine();
    let devices = machine.start();
    assert_eq!(deletions_within_a_minute(&machine).await, 0);
    for name in ["one", "two"] {
        assert_fails(launch(&devices, &claiming(name, None)).await, "is not registered");
    }
    assert_eq!(deletions_within_a_minute(&machine).await, 1);
}

#[tokio::test]
async fn a_driver_that_has_gone_loses_its_slices_to_this_agent_and_the_next() {
    let machine = machine();
    let _devices = machine.start();
    let driver = plug(&machine).await;
    assert_eq!(deletions_within_a_minute(&machine).await, 0);
    drop(driver);
    assert_eq!(deletions_within_a_minute(&machine).await, 1);
    let _next = machine.start();
    assert_eq!(deletions_within_a_minute(&machine).await, 2);
}

#[tokio::test]
async fn a_damaged_record_is_rebuilt() {
    let (machine, pod) = (machine(), claiming("one", None));
    std::fs::write(machine.path("dra_manager_state"), r#"{"Data":"{}","Checksum":1}"#).unwrap();
    machine.run(&pod);
    let devices = machine.start();
    let _driver = plug(&machine).await;
    devices.prepare(&pod).await.unwrap();
    assert!(machine.path("dra_manager_state.damaged").exists());
    assert_eq!(machine.open().claim_users(), ["one".into()]);
}
