//! The contract passes sound backends, and catches one that is not.

#[expect(dead_code, reason = "its `main` is not run")]
#[path = "../../examples/commands.rs"]
mod commands;
#[expect(dead_code, reason = "its `main` is not run")]
#[path = "../../examples/jobs.rs"]
mod jobs;

use std::time::Duration;

use ferrolet_node::{
    api::Container,
    contract::{Contract, GREETING, Workload},
};
use ferrolet_sim::{Script, SimRuntime, SimSettings};
use tokio::time::Instant;

use crate::rig::*;

fn as_variables(workload: Workload) -> Container {
    let env = match workload {
        Workload::Waits => json!([]),
        Workload::Exits(code) => {
            json!([{"name": "SECONDS", "value": "1"}, {"name": "EXIT_CODE", "value": code.to_string()}])
        }
    };
    serde_json::from_value(json!({"name": "", "image": "any", "env": env})).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_example_provider_keeps_it() {
    let jobs = jobs::Jobs::default();
    Contract::new(async || Backend::pods(jobs.clone())).containers(as_variables).check().await;
}

#[tokio::test]
async fn the_example_runtime_keeps_it() {
    let commands = commands::Commands::default();
    Contract::new(async || Backend::containers(commands.clone())).check().await;
}

#[tokio::test(start_paused = true)]
async fn the_simulation_keeps_it() {
    let sim =
        SimRuntime::new((Instant::now(), Timestamp::now()), SimSettings::default(), |_, container, _| match container
            .env
            .or_empty()
            .last()
            .and_then(|code| code.value.as_ref())
        {
            Some(code) => Script::exits(Duration::from_secs(1), code.parse().unwrap()),
            None => Script { output: vec![GREETING.into()], ..Script::default() },
        });
    Contract::new(async || Backend::containers(sim.clone())).containers(as_variables).check().await;
}

#[tokio::test(start_paused = true)]
async fn breaches_are_named() {
    let forgetful = Contract::new(async || Backend::pods(jobs::Jobs::default())).containers(as_variables);
    assert!(forgetful.run().await.unwrap_err().promise.contains("restarted agent"));
    let never_exits = Contract::new(async || Backend::pods(Scripted::default()));
    let breach = never_exits.run().await.unwrap_err();
    assert!(breach.promise.contains("exit") && breach.detail.contains("to be Succeeded"), "{breach}");
}
