use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::plugins::checkpoint;

const GPU: &str = "example.com/gpu";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Init,
    Sidecar,
    Regular,
}

/// The containers are called by their places. The regular ones must come last.
fn pod(uid: usize, roles: &[Role]) -> Pod {
    let named = |regular: bool| {
        let chosen = roles.iter().enumerate().filter(|(_, role)| (**role == Role::Regular) == regular);
        let container = |(place, role): (usize, &Role)| json!({"name": place.to_string(), "restartPolicy": (*role == Role::Sidecar).then_some("Always")});
        chosen.map(container).collect::<Vec<_>>()
    };
    let spec = json!({"initContainers": named(false), "containers": named(true)});
    serde_json::from_value(json!({"metadata": {"uid": uid.to_string()}, "spec": spec})).unwrap()
}

fn request(pod: &Pod, place: usize, count: usize) -> Request<'_> {
    Request { pod, container: pod.declared_containers().nth(place).unwrap(), resource: GPU, count }
}

/// One device for each letter from `a`, on the node that is given. -1 is none.
fn books(nodes: &[i32]) -> Books {
    let device = |(id, node): (char, &i32)| (id.to_string(), Device { healthy: true, nodes: NumaMask::of(*node) });
    let mut books = Books::default();
    books.list(GPU, ('a'..).zip(nodes).map(device).collect());
    books
}

fn take(
    books: &mut Books,
    request: Request<'_>,
    affinity: Option<NumaMask>,
    preferred: &str,
) -> Result<String, Shortage> {
    let preferred: Vec<_> = preferred.chars().map(String::from).collect();
    let ids = books.choose(request, affinity)?.settle(&preferred);
    books.reserve(request, &ids, affinity);
    Ok(ids.concat())
}

#[test]
fn affinity_comes_before_the_plugins_preference() {
    let pod = pod(0, &[Role::Regular]);
    for (count, node, preferred, expected) in [
        (2, None, "", Ok("ab")),
        (2, None, "ez", Ok("ea")),
        (1, Some(1), "ae", Ok("e")),
        (3, Some(1), "", Ok("deb")),
        (3, Some(1), "a", Ok("dea")),
        (5, Some(0), "", Ok("bcdea")),
        (6, None, "", Err(Shortage(5))),
    ] {
        let taken = take(&mut books(&[-1, 0, 0, 1, 1]), request(&pod, 0, count), node.map(NumaMask::of), preferred);
        assert_eq!(taken, expected.map(String::from), "{count} on {node:?}, preferring {preferred}");
    }
}

#[test]
fn containers_take_over_from_init_containers_and_not_from_sidecars() {
    let (pod, mut books) =
        (pod(0, &[Role::Init, Role::Sidecar, Role::Init, Role::Regular, Role::Regular]), books(&[0; 4]));
    let taken = [(0, 2), (1, 1), (2, 2), (3, 1), (4, 2)]
        .map(|(place, count)| take(&mut books, request(&pod, place, count), None, "").unwrap());
    assert_eq!(taken, ["ab", "a", "bc", "b", "cd"]);
}

#[test]
fn a_hint_shows_what_is_free_and_what_is_taken_over() {
    let (rival, pod, mut books) = (pod(1, &[Role::Regular]), pod(0, &[Role::Init, Role::Regular]), books(&[0, 0, 1]));
    let hint = |books: &Books, place: Option<usize>, count| {
        let hint = books.hint(&pod, place.map(|place| request(&pod, place, count).container), GPU, count)?;
        let mut supplies = hint.unwrap().supplies;
        supplies.sort_by_key(|supply| (supply.nodes, supply.free));
        Ok(Vec::from_iter(supplies.iter().map(|supply| (supply.free, supply.reused))))
    };
    take(&mut books, request(&rival, 0, 1), None, "").unwrap();
    assert_eq!(hint(&books, None, 2), Ok(vec![(0, false), (1, false), (1, false)]));
    assert_eq!(hint(&books, None, 3), Err(Shortage(2)));
    take(&mut books, request(&pod, 0, 1), None, "").unwrap();
    assert_eq!(hint(&books, Some(0), 1), Ok(vec![(0, false), (1, false), (0, false)]));
    assert_eq!(hint(&books, Some(1), 2), Ok(vec![(0, false), (1, true), (1, false)]));
    assert_eq!(self::books(&[-1]).hint(&pod, None, GPU, 1), Ok(None));
}

#[derive(Debug, Clone)]
enum Step {
    /// Sets aside what each container of this pod lacks.
    Reserve(usize, Option<u32>),
    /// Confirms the pod's next container, with these preferences.
    Confirm(usize, String),
    Release(usize),
    Health(usize, bool),
    Restart,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let preference = prop::collection::vec(prop::char::range('a', 'j'), 0..4).prop_map(String::from_iter);
    let step = prop_oneof![
        4 => (0..4_usize, prop::option::of(0..3_u32)).prop_map(|(pod, node)| Step::Reserve(pod, node)),
        8 => (0..4_usize, preference).prop_map(|(pod, preferred)| Step::Confirm(pod, preferred)),
        2 => (0..4_usize).prop_map(Step::Release),
        1 => (0..8_usize, any::<bool>()).prop_map(|(device, healthy)| Step::Health(device, healthy)),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 0..80)
}

fn containers() -> impl Strategy<Value = Vec<(Role, usize)>> {
    let role = prop::sample::select(vec![Role::Init, Role::Sidecar, Role::Regular]);
    prop::collection::vec((role, 1..4_usize), 1..5).prop_map(|mut containers| {
        containers.sort_by_key(|(role, _)| *role == Role::Regular);
        containers
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_device_is_granted_twice_and_all_come_back(shapes in prop::collection::vec(containers(), 4), steps in steps()) {
        let roles = |pod: usize| Vec::from_iter(shapes[pod].iter().map(|(role, _)| *role));
        let pods: Vec<_> = (0..4).map(|uid| pod(uid, &roles(uid))).collect();
        let requests = |pod: usize| {
            Vec::from_iter(shapes[pod].iter().enumerate().map(|(place, (_, count))| request(&pods[pod], place, *count)))
        };
        let mut books = books(&[-1, 0, 0, 0, 1, 1, 1, 2]);
        let mut devices = books.resources[GPU].devices.clone();
        for step in steps {
            match step {
                Step::Reserve(pod, node) => {
                    let mut lacking = requests(pod);
                    lacking.retain(|request| books.grant_for(*request).is_none());
                    lacking.into_iter().try_for_each(|it| take(&mut books, it, node.map(NumaMask::of), "").map(drop)).ok();
                }
                Step::Confirm(pod, preferred) => {
                    let is_reserved = |it: &Request| books.grant_for(*it).is_some_and(|it| it.allocation().is_none());
                    if let Some(request) = requests(pod).into_iter().find(is_reserved) {
                        let taken = take(&mut books, request, None, &preferred);
                        prop_assert!(taken.is_ok() || devices.values().any(|device| !device.healthy));
                        for id in taken.iter().flat_map(|ids| ids.chars()) {
                            prop_assert!(devices[&id.to_string()].healthy);
                            books.confirm(request, Allocation::default());
                        }
                    }
                }
                Step::Release(pod) => drop(books.revoke(&|grant| *grant.pod == *pods[pod].uid())),
                Step::Health(device, healthy) => devices.values_mut().nth(device).unwrap().healthy = healthy,
                Step::Restart => books = checkpoint::decode(&checkpoint::encode(&books).unwrap()).unwrap(),
            }
            books.list(GPU, devices.clone());

            let key = |grant: &Grant| (grant.pod.parse::<usize>().unwrap(), grant.container.parse::<usize>().unwrap());
            for one in &books.grants {
                let (pod, place) = key(one);
                prop_assert_eq!(one.devices.len(), shapes[pod][place].1);
                for other in books.grants.iter().filter(|other| key(other) > key(one)) {
                    let may_share = one.pod == other.pod && (shapes[pod][place].0 == Role::Init || other.allocation().is_none());
                    prop_assert!(may_share || one.ids().all(|id| !other.devices.contains_key(id)));
                }
            }
        }
        for pod in &pods {
            books.revoke(&|grant| *grant.pod == *pod.uid());
        }
        let healthy = books.resources[GPU].healthy().count();
        prop_assert_eq!(books.choose(request(&pods[0], 0, 9), None).err(), Some(Shortage(healthy)));
    }
}
