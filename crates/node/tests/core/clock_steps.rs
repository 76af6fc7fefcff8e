//! The wall clock is stepped while the node waits for things.

use std::cell::Cell;

use ferrolet_node::{Clock, Timestamp};
use ferrolet_sim::{Script, SimSettings};
use serde_json::json;
use tokio::time::Instant;

use crate::rig::{Rig, app, pass, plain, secs};

thread_local! {
    /// What the node's clock showed at an instant.
    static SET: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) };
}

fn wall() -> Timestamp {
    let (shown, at) = SET.get().expect("the clock is set");
    shown + at.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_step_either_way_moves_no_deadline_grace_period_or_back_off() {
    for step in [-86_400, 0, 86_400] {
        let mut rig = Rig::idle(SimSettings::default(), |container, attempt| match (container, attempt) {
            ("crashes", 0..2) => Script::exits(secs(1), 1),
            _ => Script { stop_time: std::time::Duration::MAX, ..Script::default() },
        });
        SET.set(Some((rig.sim.now(), Instant::now())));
        rig.tune = |settings| settings.clock = Clock::Given(wall);
        rig.start();
        let limits = json!({"activeDeadlineSeconds": 100, "terminationGracePeriodSeconds": 10});
        rig.create("limited", app(json!({}), limits));
        rig.create("crashing", json!({"containers": [{"name": "crashes"}]}));
        rig.run("steady", plain()).await;
        rig.run("deleted", plain()).await;
        rig.delete("deleted", 60);
        pass(5).await;

        let stepped = Timestamp::from_second(wall().as_second() + step).expect("a valid time");
        SET.set(Some((stepped, Instant::now())));
        // Any change makes a pod's task look at the clock.
        for name in ["limited", "crashing", "steady", "deleted"] {
            rig.api.patch(&crate::rig::path(name), &json!({"metadata": {"labels": {"a": "b"}}})).expect("it exists");
        }
        pass(200).await;

        let when = |uid, effect| Vec::from_iter(rig.times(uid, effect).iter().map(|at| at.as_secs()));
        assert_eq!(when("limited", "exited"), [110], "after a step of {step}");
        assert_eq!(when("deleted", "exited"), [60], "after a step of {step}");
        assert_eq!(when("crashing", "started"), [0, 1, 12], "after a step of {step}");
        assert_eq!(when("steady", "exited"), [0; 0], "after a step of {step}");
    }
}
