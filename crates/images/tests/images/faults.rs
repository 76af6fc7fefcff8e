//! Pulls that are cut, starved or lied to. None may leave anything that passes for whole.

use std::{fs, time::Duration};

use ferrolet_images::{Image, Result};
use rustix::{
    mount::{MountFlags, UnmountFlags, mount, unmount},
    process::{Pid, Signal, kill_process},
};

use crate::{builder::*, fixture::*, registry::*};

crate::cases![
    cut_anywhere_is_survived_or_leaves_nothing,
    layer_goes_on_from_each_byte,
    server_without_ranges_is_read_again,
    busy_registry_is_asked_a_few_times,
    silence_ends_a_pull,
    wrong_content_is_refused,
    dropped_pull_cleans_up,
    killed_pull_is_cleaned_up_by_the_next,
    full_disk_fails_the_pull_alone,
];

fn cut_anywhere_is_survived_or_leaves_nothing() {
    let registry = Registry::start();
    let name = registry.push("1", &Built::new(&[layer("a", "1"), layer("b", "2")]));
    // The link lasts for so many bytes of all answers together, and then comes back or not.
    let cut_after = |mut budget: usize, comes_back: bool| {
        registry.rule(move |_, answer| {
            let Some(left) = budget.checked_sub(answer.head().len() + answer.body.len()) else {
                return answer.cut_at(std::mem::replace(&mut budget, if comes_back { usize::MAX } else { 0 }));
            };
            budget = left;
            answer
        });
    };
    for budget in (0..).step_by(29) {
        let t = Fixture::new();
        cut_after(budget, false);
        if t.pull(&name).is_ok() {
            assert!(budget > 1000, "the image came in {budget} bytes");
            break;
        }
        t.assert_empty();
        cut_after(budget, true);
        let image = t.pull(&name).unwrap_or_else(|error| panic!("after a cut at {budget}: {error}"));
        assert_eq!(t.files(&image), listing(&[("a", "1"), ("b", "2")]));
    }
}

fn pull_with(
    t: &Fixture,
    built: &Built,
    mut rule: impl FnMut(Answer) -> Answer + Send + 'static,
) -> (Result<Image>, usize) {
    let (registry, blob) = (Registry::start(), built.blobs[0].clone());
    registry.rule(move |request, answer| if request.is_for(&blob) { rule(answer) } else { answer });
    (t.pull(&registry.push("1", built)), registry.fetches_of(&built.blobs[0]))
}

fn layer_goes_on_from_each_byte() {
    let (t, built) = (Fixture::new(), Built::version("1"));
    let (image, fetches) = pull_with(&t, &built, |answer| answer.cut_in_body(1));
    assert_eq!((&*t.files(&image.unwrap())["version"], fetches), ("1", built.blobs[0].len()));
}

fn server_without_ranges_is_read_again() {
    let (t, built) = (Fixture::new(), Built::new(&[large_layer(1 << 20)]));
    let (blob, mut reach) = (built.blobs[0].clone(), 0);
    let (image, fetches) = pull_with(&t, &built, move |_| {
        reach += 400_000;
        Answer::new(200, blob.clone()).cut_in_body(reach)
    });
    assert_eq!((image.unwrap().size, fetches), (1 << 20, 3));
}

fn busy_registry_is_asked_a_few_times() {
    let (t, built) = (Fixture::new(), Built::version("1"));
    for (status, expected) in [(503, 5), (429, 5), (404, 1), (403, 1)] {
        let (outcome, fetches) = pull_with(&t, &built, move |_| Answer::new(status, ""));
        assert_fails(outcome, &format!(": {status} "));
        assert_eq!(fetches, expected, "{status}");
    }
    let mut troubles = vec![500, 502, 504, 408];
    pull_with(&t, &built, move |answer| troubles.pop().map_or(answer, |status| Answer::new(status, ""))).0.unwrap();
}

fn silence_ends_a_pull() {
    let t = Fixture::stalling_after(Duration::from_millis(300));
    assert_fails(
        pull_with(&t, &Built::version("1"), |answer| answer.stall_in_body(0)).0,
        "nothing was received for 300ms",
    );
    t.assert_empty();
}

fn wrong_content_is_refused() {
    let (t, registry, built) = (Fixture::new(), Registry::start(), Built::new(&[layer("a", "1"), layer("b", "2")]));
    let name = format!("{}@{}", registry.push("1", &built), digest(&built.manifest_json()));
    for part in built.parts() {
        registry.rule(move |request, mut answer| {
            if request.is_for(&part) {
                // In a layer this is gzip's time stamp, which nothing else checks.
                answer.body[4] ^= 1;
            }
            answer
        });
        assert_fails(t.pull(&name), "the content has the digest");
        t.assert_empty();
    }

    registry.behave();
    let whole = gzip(&layer("version", "1"));
    for (blob, expected) in [
        (gzip(&layer("version", "2")), "once decompressed: the content has the digest"),
        (gzip(&[layer("version", "1"), vec![1]].concat()), "once decompressed: the content has the digest"),
        (whole[..whole.len() - 4].to_vec(), "cannot decompress"),
        (vec![b'x'; 3 << 20], "not a tar archive"),
    ] {
        assert_fails(t.pull(&registry.push("2", &Built { blobs: vec![blob], ..Built::version("1") })), expected);
        t.assert_empty();
    }
}

/// An image whose top layer stops half-way, once.
fn stalling(registry: &Registry) -> String {
    let built = Built::new(&[layer("a", "1"), large_layer(1 << 20)]);
    let mut blob = Some(built.blobs[1].clone());
    registry.rule(move |request, answer| match blob.take_if(|blob| request.is_for(blob)) {
        Some(_) => answer.stall_in_body(500_000),
        None => answer,
    });
    registry.push("1", &built)
}

/// Runs a pull until the lower layer is whole and the upper one half, and then `then` beside it.
fn half_way(t: &Fixture, name: &str, then: impl Future<Output = ()>) -> Option<Result<Image>> {
    let reached = tokio::sync::Notify::new();
    let observer = |progress: ferrolet_images::Progress| {
        if progress.layers == 1 && progress.bytes > 500_000 {
            reached.notify_one();
        }
    };
    t.runtime.block_on(async {
        tokio::select! {
            outcome = t.store.pull(name, None, &observer) => Some(outcome),
            () = async { reached.notified().await; then.await } => None,
        }
    })
}

fn dropped_pull_cleans_up() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let collect_beside_it = async {
        t.store.collect().await.unwrap();
        assert_eq!((t.names_in("layers").len(), t.names_in("scratch").len()), (1, 2), "a live pull lost its work");
    };
    assert!(half_way(&t, &stalling(&registry), collect_beside_it).is_none());
    wait_until("nothing is left", || t.names_in("layers").is_empty() && t.names_in("scratch").is_empty());
    t.assert_empty();
}

fn killed_pull_is_cleaned_up_by_the_next() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let name = stalling(&registry);
    let kill = async {
        let child = fs::read_to_string("/proc/thread-self/children").unwrap();
        let uses_store = |pid: &&str| {
            let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            open.any(|fd| fd.path().read_link().is_ok_and(|path| path.starts_with(t.store.dir())))
        };
        let pid = child.split_whitespace().find(uses_store).unwrap().parse().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
        std::future::pending().await
    };
    assert_fails(half_way(&t, &name, kill).unwrap(), "the helper process failed: signal: 9");
    assert_eq!((t.find(&name), t.names_in("scratch").len()), (None, 2));
    assert_eq!(t.files(&t.pull(&name).unwrap()).len(), 2);
    t.settle();
}

fn full_disk_fails_the_pull_alone() {
    let (t, registry) = (Fixture::new(), Registry::start());
    mount("tmpfs", t.store.dir(), "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
    t.run(ferrolet_images::Store::open(t.store.dir()));
    let small = t.pull(&registry.push("small", &Built::version("1"))).unwrap();
    assert_fails(t.pull(&registry.push("large", &Built::new(&[large_layer(2 << 20)]))), "No space left on device");
    t.settle();
    assert_eq!(t.run(t.store.list()), std::slice::from_ref(&small));

    fs::write(t.path("store/filler"), vec![1; 1 << 20]).unwrap_err();
    t.run(ferrolet_images::Store::open(t.store.dir()));
    t.run(t.store.remove(&small.id));
    t.assert_empty();
    unmount(t.store.dir(), UnmountFlags::DETACH).unwrap();
}
