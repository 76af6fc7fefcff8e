use std::fs;
use std::sync::Arc;

use ferrolet_backend::{PodExt, SEEN_ANNOTATION, SOURCE_ANNOTATION};
use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Machine, summary, yaml};
use crate::catalog::Catalog;
use crate::directory::Scan;
use crate::{Host, RunningSandbox, Source};

const BEFORE: &str = "2001-01-01T00:00:00.000000000Z";
const AFTER: &str = "2999-01-01T01:00:00.000000000+01:00";

impl Machine {
    /// Starts the agent, with sandboxes of pod `a-n` running, each a UID and when it was seen.
    fn start(&self, running: &[(&str, &str)]) -> Catalog {
        let sandbox = |(uid, seen): &(&str, &str)| RunningSandbox {
            namespace: "default".into(),
            name: "a-n".into(),
            uid: (*uid).into(),
            annotations: [(SOURCE_ANNOTATION.into(), "file".into()), (SEEN_ANNOTATION.into(), (*seen).into())].into(),
        };
        Catalog::open(Source::File, Host { running: running.iter().map(sandbox).collect(), ..self.host() })
    }

    fn scan(&self, catalog: &mut Catalog) -> Option<Vec<Arc<Pod>>> {
        catalog.update(Scan::of(&self.manifests(), "n").map(|scan| scan.readings))
    }

    fn uid_at_start(&self, running: &[(&str, &str)]) -> String {
        self.scan(&mut self.start(running)).unwrap()[0].uid().to_owned()
    }

    fn problems(&self, catalog: &Catalog) -> Vec<String> {
        catalog
            .problems()
            .iter()
            .map(|problem| problem.replace(&format!("{}/", self.manifests().display()), ""))
            .collect()
    }
}

#[test]
fn copies_never_run_and_clashes_are_reported() {
    let machine = Machine::new();
    for name in ["web.yaml", "web.yaml.backup", "web.yaml~", "#web.yaml#", ".web.yaml.swp", "web copy.yaml", "a"] {
        machine.write(name, &yaml("web", if name == "web.yaml" { "right" } else { "wrong" }));
    }
    machine.write("gone.bak", &yaml("gone", "wrong"));
    let mut catalog = machine.start(&[]);
    assert_eq!(summary(&machine.scan(&mut catalog).unwrap()), "web-n=right");
    let problems = machine.problems(&catalog);
    assert_eq!(problems.len(), 6, "{problems:?}");
    assert_eq!(problems[3], "web copy.yaml: default/web-n is skipped, as web.yaml has a pod of that name or UID");
    assert_eq!(problems[4], "web.yaml.backup: skipped, as its name is that of a backup copy");

    machine.write("w.yaml", &yaml("web", "wrong"));
    assert_eq!(machine.scan(&mut catalog), None);
    assert_eq!(summary(&machine.scan(&mut machine.start(&[])).unwrap()), "web-n=right");
}

#[test]
fn a_broken_edit_changes_nothing_even_across_a_reboot() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    let mut catalog = machine.start(&[]);
    let first = machine.scan(&mut catalog).unwrap();

    machine.write("a.yaml", &(yaml("a", "two") + "  restartPolicy: 3"));
    assert_eq!(machine.scan(&mut catalog), None);
    let [problem] = &machine.problems(&catalog)[..] else { panic!("expected one problem") };
    assert!(
        problem.starts_with("a.yaml: line 9: spec.restartPolicy: ") && problem.ends_with("version stays"),
        "{problem}"
    );

    let mut catalog = machine.start(&[]);
    let rebooted = machine.scan(&mut catalog).unwrap();
    assert_eq!((rebooted[0].uid(), &*summary(&rebooted)), (first[0].uid(), "a-n=one"));

    machine.write("a.yaml", &yaml("a", "two"));
    assert_ne!(machine.scan(&mut catalog).unwrap()[0].uid(), first[0].uid());
    fs::remove_file(machine.file("a.yaml")).unwrap();
    assert_eq!(machine.scan(&mut catalog), Some(vec![]));
}

#[test]
fn renaming_a_file_or_spelling_out_a_default_restarts_nothing() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    let mut catalog = machine.start(&[]);
    let first = machine.scan(&mut catalog).unwrap();
    fs::remove_file(machine.file("a.yaml")).unwrap();
    machine.write("b.yaml", &(yaml("a", "one") + "  restartPolicy: Always"));
    assert_eq!(machine.scan(&mut catalog), None);
    assert_eq!(machine.uid_at_start(&[]), first[0].uid());
}

#[test]
fn a_running_pod_keeps_its_uid_if_its_file_is_older() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    let own = machine.uid_at_start(&[("outdated", BEFORE)]);
    assert_eq!(own.len(), 32);
    assert_eq!(machine.uid_at_start(&[(&own, BEFORE), ("stock", AFTER)]), own);
    assert_eq!(machine.uid_at_start(&[("stock", AFTER)]), "stock");

    machine.write("a.yaml", &(yaml("a", "one") + "# A comment"));
    assert_eq!(machine.uid_at_start(&[]), "stock", "after a reboot");
    machine.write("a.yaml", &yaml("a", "two"));
    assert_ne!(machine.uid_at_start(&[("stock", AFTER)]), "stock", "the store knows better than the clock");
}

#[test]
fn a_pod_that_may_have_come_from_a_backup_copy_is_replaced() {
    for (backup, is_kept) in [("one", true), ("other", false)] {
        let machine = Machine::new();
        machine.write("a.yaml", &yaml("a", "one"));
        machine.write("a.yaml.backup", &yaml("a", backup));
        assert_eq!(machine.uid_at_start(&[("stock", AFTER)]) == "stock", is_kept);
    }
}

#[test]
fn a_damaged_store_is_set_aside_and_running_pods_are_untouched() {
    for damage in ["", "{damaged", r#"{"version":2,"node":"n","pods":[]}"#] {
        let machine = Machine::new();
        machine.write("a.yaml", &yaml("a", "one"));
        machine.uid_at_start(&[("stock", AFTER)]);
        let store = machine.host().root_dir.join("static-pods/file.json");
        fs::write(&store, damage).unwrap();
        assert_eq!(machine.uid_at_start(&[("stock", AFTER)]), "stock");
        assert_eq!(fs::read_to_string(store.with_extension("json.damaged")).unwrap(), damage);
        assert_eq!(machine.uid_at_start(&[]), "stock");
    }
}

#[test]
fn a_failed_save_holds_no_pod_back_and_is_tried_again() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    fs::write(machine.host().root_dir, "in the way").unwrap();
    let mut catalog = machine.start(&[("stock", AFTER)]);
    assert_eq!((machine.scan(&mut catalog).unwrap().len(), catalog.problems().len()), (1, 1));
    fs::remove_file(machine.host().root_dir).unwrap();
    assert_eq!((machine.scan(&mut catalog), catalog.problems().len()), (None, 0));
    assert_eq!(machine.uid_at_start(&[]), "stock");
}

#[test]
fn what_is_not_a_manifest_is_reported_and_harms_no_other_pod() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    machine.write(
        "bomb.yaml",
        &(1..40).fold("- &l0 a\n".to_owned(), |text, n| text + &format!("- &l{n} [*l{0}, *l{0}]\n", n - 1)),
    );
    fs::File::create(machine.file("huge.yaml")).unwrap().set_len(1 << 30).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(machine.file("socket")).unwrap();
    let mut catalog = machine.start(&[]);
    assert_eq!(summary(&machine.scan(&mut catalog).unwrap()), "a-n=one");
    let problems = machine.problems(&catalog);
    assert!(problems[0].starts_with("bomb.yaml: line ") && problems[0].contains("aliases"), "{problems:?}");
    assert_eq!(
        problems[1..],
        ["huge.yaml: larger than the limit of 10 MiB", "socket: skipped, as it is not a regular file"]
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 24, ..Config::default() })]

    #[test]
    fn restarts_make_no_difference(edits in prop::collection::vec(("[abc]\\.yaml~?", "[pq]", "[xyz!-]"), 1..10)) {
        let (steady, restarted) = (Machine::new(), Machine::new());
        let mut catalog = steady.start(&[]);
        let mut current = Vec::new();
        for (file, pod, image) in edits {
            for machine in [&steady, &restarted] {
                machine.write(&file, &if image == "!" { "{broken".to_owned() } else { yaml(&pod, &image) });
                if image == "-" {
                    fs::remove_file(machine.file(&file)).unwrap();
                }
            }
            current = steady.scan(&mut catalog).unwrap_or(current);
            let uids = |pods: &[Arc<Pod>]| pods.iter().map(|pod| pod.uid().to_owned()).collect::<Vec<_>>();
            prop_assert_eq!(uids(&current), uids(&restarted.scan(&mut restarted.start(&[])).unwrap()));
        }
    }
}
