//! Finding a pod's ResourceClaims, and whether it may use them. Errors are in the pod owner's words.

use ferrolet_api::{Client, path};
use ferrolet_backend::{
    OrEmpty, PodExt,
    api::{Pod, PodResourceClaim},
};
use serde_json::Value;

use super::{API, checkpoint::Claim};

/// One entry of a pod's `resourceClaims`.
pub struct Reference<'a> {
    /// What the pod's containers call it.
    pub alias: &'a str,
    /// The ResourceClaim's name.
    pub name: &'a str,
    from_template: bool,
}

/// As `resourceclaim.Name`. A template for which the cluster chose to make no claim is left out.
pub fn references(pod: &Pod) -> Result<Vec<Reference<'_>>, String> {
    pod.spec().resource_claims.or_empty().iter().filter_map(|entry| reference(pod, entry).transpose()).collect()
}

fn reference<'a>(pod: &'a Pod, entry: &'a PodResourceClaim) -> Result<Option<Reference<'a>>, String> {
    let alias = &entry.name;
    if let Some(name) = &entry.resource_claim_name {
        return Ok(Some(Reference { alias, name, from_template: false }));
    }
    let mut made = pod.status.iter().flat_map(|status| status.resource_claim_statuses.or_empty());
    let made = made.find(|made| made.name == *alias);
    let made = made.ok_or_else(|| format!("the ResourceClaim for {alias} has not been created yet"))?;
    Ok(made.resource_claim_name.as_deref().map(|name| Reference { alias, name, from_template: true }))
}

/// Reads a claim that is allocated and reserved for the pod. It has its drivers, and no users yet.
pub async fn fetch(client: &Client, pod: &Pod, reference: &Reference<'_>) -> Result<Claim, String> {
    let (namespace, name) = (pod.namespace(), reference.name);
    let object = client.get::<Value>(&path::grouped(API, "resourceclaims", Some(namespace), name)).await;
    let object = object.map_err(|error| format!("cannot read ResourceClaim {name}: {error}"))?;
    let (metadata, status) = (&object["metadata"], &object["status"]);

    let is_the_pod = |other: &Value| other["uid"] == pod.uid();
    let controls = |owner: &Value| is_the_pod(owner) && owner["controller"] == true;
    if reference.from_template && !items(&metadata["ownerReferences"]).any(controls) {
        return Err(format!("ResourceClaim {name} was not created for this pod"));
    }
    if !items(&status["reservedFor"]).any(is_the_pod) {
        return Err(format!("this pod is not allowed to use ResourceClaim {name}, which is not reserved for it"));
    }
    if status["allocation"].is_null() {
        return Err(format!("ResourceClaim {name} is not allocated"));
    }
    let drivers = items(&status["allocation"]["devices"]["results"]).filter_map(|result| result["driver"].as_str());
    Ok(Claim {
        uid: metadata["uid"].as_str().unwrap_or_default().into(),
        name: name.into(),
        namespace: namespace.into(),
        drivers: drivers.map(|driver| (driver.to_owned(), Default::default())).collect(),
        ..Claim::default()
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
