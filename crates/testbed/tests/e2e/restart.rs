//! The agent is killed and comes back.

use ferrolet_testbed::AGENT;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(running_pods_are_adopted).alone(),
    case!(pods_stay_ready).alone().stock_fails("reports probed pods as unready until it has probed them"),
    case!(running_pods_are_not_judged_again).alone().stock_fails("admits every pod again"),
    case!(what_happened_meanwhile_is_caught_up_on).alone(),
    case!(deletion_under_way_is_finished).alone(),
    case!(starting_pods_survive_kills).alone().stock_fails("counts an interrupted start as a restart"),
    case!(damaged_state_does_not_stop_the_node).alone().stock_fails("refuses to start"),
];

fn crash_and_return(t: &Test) -> Result<()> {
    t.cluster.service(AGENT).kill()?;
    t.cluster.start_agent(t.agent)
}

fn running_pods_are_adopted(t: &Test) -> Result<()> {
    let inits = [
        container("init", "echo init >>/out/log", json!({})),
        container("side", SLEEP, json!({"restartPolicy": "Always"})),
    ];
    let spec = sleeping(json!({"volumeMounts": [{"name": "ram", "mountPath": "/ram"}]}));
    let volumes = json!([{"name": "ram", "emptyDir": {"medium": "Memory"}}]);
    let before = t.start("pod", t.sharing(merge(spec, json!({"initContainers": inits, "volumes": volumes}))))?;
    t.exec("pod", "echo kept >/ram/file")?;
    t.output("job", t.sharing(running("echo job >>/out/log", json!({}))))?;

    crash_and_return(t)?;
    t.let_the_agent_work()?;
    let after = t.wait_ready("pod")?;
    assert_eq!(instances(&after), instances(&before));
    for field in ["startTime", "podIP"] {
        assert_eq!(after["status"][field], before["status"][field]);
    }
    assert_eq!(t.exec("pod", "cat /ram/file")?, "kept");
    assert_eq!(t.lines("log"), ["init", "job"]);
    assert_eq!(t.get("job")?["status"]["phase"], "Succeeded");

    // An adopted container is watched like any other.
    t.exec("pod", "killall sleep").ok();
    t.wait("pod", "restarted", |pod| restarts(pod) == 1 && ready(pod)).map(drop)
}

fn pods_stay_ready(t: &Test) -> Result<()> {
    let slow = probe(shell("sleep 1; echo >>/out/probes"));
    t.start("pod", t.sharing(sleeping(json!({"startupProbe": slow, "readinessProbe": slow}))))?;
    let watch = t.watch()?;
    crash_and_return(t)?;
    t.wait_more_lines("probes", 3)?;
    for change in watch.history("pod")? {
        assert!(ready(&change.object), "it went unready: {}", change.object["status"]);
    }
    Ok(())
}

fn running_pods_are_not_judged_again(t: &Test) -> Result<()> {
    let label = |value| t.api.patch(NODE_PATH, &json!({"metadata": {"labels": {"pool": value}}}));
    label(json!("blue"))?;
    crash_and_return(t)?;
    let before = t.start("pod", json!({"nodeSelector": {"pool": "blue"}}))?;
    label(Value::Null)?;
    crash_and_return(t)?;
    t.let_the_agent_work()?;
    let after = t.get("pod")?;
    assert!(ready(&after) && instances(&after) == instances(&before), "{}", after["status"]);
    assert_eq!(t.runtime_tasks(&after)?.len(), 2);
    Ok(())
}

fn what_happened_meanwhile_is_caught_up_on(t: &Test) -> Result<()> {
    let ends = t.start("ends", t.sharing(once(running(&format!("{}; exit 6", await_file("go")), json!({})))))?;
    t.start("deleted", json!({}))?;
    let vanished = t.start("vanished", json!({}))?;

    t.cluster.service(AGENT).kill()?;
    t.give("go")?;
    until("only the sandbox to run", || Ok(t.runtime_tasks(&ends)?.len() == 1))?;
    t.delete("deleted")?;
    t.delete_within("vanished", 0)?;
    t.create("new", json!({}))?;
    t.cluster.start_agent(t.agent)?;

    assert_eq!(main_of(&t.wait_phase("ends", "Failed")?)["state"]["terminated"]["exitCode"], 6);
    t.wait_gone("deleted")?;
    t.wait_ready("new")?;
    t.wait_stopped(&vanished)?;
    t.wait_directory_gone(&vanished)
}

fn deletion_under_way_is_finished(t: &Test) -> Result<()> {
    let script = format!("trap 'echo term >>/out/log' TERM; echo up >>/out/log; {}", await_file("go"));
    t.start("pod", t.sharing(merge(running(&script, json!({})), json!({"terminationGracePeriodSeconds": 3600}))))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_lines("log", 2)?;
    crash_and_return(t)?;
    t.let_the_agent_work()?;
    assert!(is_running(&t.get("pod")?), "its grace period was cut short");
    t.give("go")?;
    t.wait_gone("pod")?;
    assert_eq!(t.lines("log").iter().filter(|line| *line == "up").count(), 1);
    Ok(())
}

fn starting_pods_survive_kills(t: &Test) -> Result<()> {
    let agent = t.cluster.service(AGENT);
    let inits = ["one", "two"].map(|name| container(name, "echo >>/out/steps", json!({})));
    let spec =
        t.sharing(merge(running(&format!("echo >>/out/steps; {SLEEP}"), json!({})), json!({"initContainers": inits})));
    // Each round's pods are at different steps when this many of their nine containers have run.
    let mut names = Vec::new();
    for (round, steps) in [1, 3, 5, 7].into_iter().enumerate() {
        let before = t.lines("steps").len();
        for index in 0..3 {
            names.push(format!("pod-{round}-{index}"));
            t.create(&names[names.len() - 1], spec.clone())?;
        }
        t.wait_lines("steps", before + steps)?;
        agent.kill()?;
        agent.start()?;
    }
    for name in &names {
        let pod = t.wait_ready(name)?;
        for status in ["one", "two", "main"].map(|container| status_of(&pod, container)) {
            assert_eq!(status["restartCount"], 0, "{name}/{} after {}", text(&status["name"]), status["lastState"]);
        }
        until("one sandbox and one container to run", || Ok(t.runtime_tasks(&pod)?.len() == 2))?;
    }
    Ok(())
}

fn damaged_state_does_not_stop_the_node(t: &Test) -> Result<()> {
    let before = t.start("old", json!({}))?;
    t.cluster.service(AGENT).kill()?;
    let files = ["cpu_manager_state", "memory_manager_state", "allocated_pods_state", "actuated_pods_state"];
    let files = files.map(|file| format!("/var/lib/kubelet/{file}"));
    files.iter().try_for_each(|file| t.cluster.write(file, "{damaged"))?;
    let outcome = t.cluster.start_agent(t.agent).and_then(|()| t.let_the_agent_work());
    // Later cases start the stock kubelet, which a damaged file would stop.
    for file in files.iter().filter(|file| t.cluster.read(file).is_ok_and(|content| content == "{damaged")) {
        std::fs::remove_file(t.cluster.path(file))?;
    }
    outcome?;
    assert_eq!(instances(&t.wait_ready("old")?), instances(&before));
    Ok(())
}
