//! The Summary API and the pages of metrics.

mod comparison;
mod figures;

use ferrolet_testbed::{AGENT_PORT, Agent};

use self::figures::Figures;
use crate::claims::claim;
use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(series_go_with_their_pod),
    case!(prometheus_scrapes_every_page),
    case!(figures_agree_with_the_stock_kubelets).alone(),
];

const PAGES: [&str; 5] = ["/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource", "/metrics/slis"];
const PROMETHEUS_PORT: u16 = 9090;

fn probed() -> Value {
    sleeping(json!({"livenessProbe": probe(shell("true"))}))
}

fn series_go_with_their_pod(t: &Test) -> Result<()> {
    let agent = t.cluster.https(AGENT_PORT)?;
    let wait_for_mentions = |expected: bool| {
        for path in ["/stats/summary", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource"] {
            until(&format!("{path} to mention the pod: {expected}"), || {
                Ok(agent.get(path)?.success()?.contains(&format!("\"{}\"", t.namespace)) == expected)
            })?;
        }
        anyhow::Ok(())
    };
    t.start("pod", probed())?;
    wait_for_mentions(true)?;
    t.delete_within("pod", 1)?;
    wait_for_mentions(false)
}

fn prometheus_scrapes_every_page(t: &Test) -> Result<()> {
    t.start("pod", probed())?;
    let (role, account) = (t.namespace.as_str(), format!("{}:default", t.namespace));
    t.kubectl(&["create", "clusterrole", role, "--verb=get", "--resource=nodes/metrics"])?;
    t.kubectl(&["create", "clusterrolebinding", role, "--clusterrole", role, "--serviceaccount", &account])?;
    let token = t.kubectl(&["create", "token", "default"])?;
    // A refusal would be remembered, so the agent is not asked until the binding has taken effect.
    let user = format!("--as=system:serviceaccount:{account}");
    eventually("the binding", || t.kubectl(&["auth", "can-i", "get", "nodes", "--subresource=metrics", &user]))?;

    let job = |path: &str| {
        json!({
            "job_name": path,
            "metrics_path": path,
            "scheme": "https",
            "honor_labels": true,
            "authorization": {"credentials": token.trim()},
            "tls_config": {"insecure_skip_verify": true},
            "static_configs": [{"targets": [format!("{NODE_IP}:{AGENT_PORT}")]}],
        })
    };
    let config = json!({"global": {"scrape_interval": "5s", "scrape_timeout": "5s"}, "scrape_configs": PAGES.map(job)});
    t.cluster.write(&t.shared("prometheus.yml"), config.to_string())?;
    let _prometheus = t.cluster.spawn(t.cluster.command(ferrolet_testbed::prometheus()?).args([
        format!("--config.file={}", t.shared("prometheus.yml")),
        format!("--storage.tsdb.path={}", t.shared("data")),
        format!("--web.listen-address={NODE_IP}:{PROMETHEUS_PORT}"),
        "--log.level=error".into(),
    ]))?;
    let prometheus = t.cluster.http(NODE_IP, PROMETHEUS_PORT)?;
    let query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        anyhow::Ok(items(&prometheus.get(&format!("/api/v1/query?query={encoded}"))?.json()?["data"]["result"]).len())
    };

    eventually("every page to be scraped", || {
        let targets = prometheus.get("/api/v1/targets")?.json()?["data"]["activeTargets"].take();
        let up = items(&targets).iter().filter(|target| target["health"] == "up" && target["lastError"] == "");
        ensure!(up.count() == PAGES.len(), "the targets are {targets:#}");
        Ok(())
    })?;
    // What dashboards ask. A rate needs two scrapes.
    let pod = format!(r#"namespace="{}",pod="pod""#, t.namespace);
    for expression in [
        format!(r#"irate(container_cpu_usage_seconds_total{{job="/metrics/cadvisor",image!="",{pod}}}[5m])"#),
        format!(r#"container_memory_working_set_bytes{{job="/metrics/cadvisor",container!="",image!="",{pod}}} > 0"#),
        format!(r#"rate(container_network_transmit_bytes_total{{{pod}}}[5m])"#),
        format!(r#"rate(pod_cpu_usage_seconds_total{{{pod}}}[5m]) > 0"#),
        format!(r#"rate(prober_probe_total{{result="successful",{pod}}}[5m]) > 0"#),
        "histogram_quantile(0.99, kubelet_pod_start_duration_seconds_bucket) > 0".into(),
        "histogram_quantile(0.99, kubelet_pleg_relist_duration_seconds_bucket) * on (instance) kubelet_node_name"
            .into(),
        r#"kubelet_runtime_operations_total{operation_type="start_container"} > 0"#.into(),
        r#"rate(rest_client_requests_total{code=~"2.."}[5m])"#.into(),
    ] {
        until(&expression, || Ok(query(&expression)? > 0))?;
    }

    // Prometheus drops a repeated or backward sample, and still calls the scrape a success.
    let own = figures::series(&prometheus.get("/metrics")?.success()?)?;
    for problem in ["duplicate_timestamp", "out_of_order", "out_of_bounds"] {
        let name = format!("prometheus_target_scrapes_sample_{problem}_total");
        assert_eq!(own.iter().find(|series| series.name == name).map(|series| series.value), Some(0.0), "{name}");
    }
    Ok(())
}

/// A pod with limits that writes to its layer, its log and every kind of volume, takes some memory, and rests.
fn busy_then_idle() -> Value {
    let volumes = json!([
        {"name": "disk", "emptyDir": {}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
        {"name": "map", "configMap": {"name": "map"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
    ]);
    let mount = |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/{}", text(&volume["name"]))});
    let script = format!(
        "fill() {{ dd if=/dev/zero of=$1 bs=256K count=$2 conv=fsync; }}; fill /file 1; fill /disk/file 2; \
         fill /memory/file 128; seq 3000; echo >/out/rests; {SLEEP}"
    );
    let fields = json!({
        "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "500m", "memory": "128Mi"}},
        "volumeMounts": items(&volumes).iter().map(mount).collect::<Vec<_>>(),
    });
    merge(running(&script, fields), json!({"volumes": volumes}))
}

/// The stock kubelet has its turn between two of the agent's, so each of its counters must lie between theirs.
fn figures_agree_with_the_stock_kubelets(t: &Test) -> Result<()> {
    claim(t, NODE)?;
    t.add("configmaps", "map", json!({"data": {"key": "value"}}))?;
    let settings = json!({"volumeStatsAggPeriod": "2s"});
    let (tested, stock) = (t.agent.with_config(settings.clone()), Agent::stock().with_config(settings));
    let take_turn = |agent| t.cluster.start_agent(agent).and_then(|()| t.let_the_agent_work());

    // The API server's port is always open, and a probe of it costs the pod nothing.
    let passing = probe(json!({"tcpSocket": {"host": NODE_IP, "port": 6443}}));
    t.cluster.start_agent(&tested)?;
    t.create("limited", t.sharing(busy_then_idle()))?;
    t.create(
        "pair",
        json!({"containers": [container("main", SLEEP, json!({})), container("side", SLEEP, json!({}))]}),
    )?;
    t.create("probed", sleeping(json!({"livenessProbe": passing})))?;
    for name in ["limited", "pair", "probed"] {
        t.wait_ready(name)?;
    }
    t.wait_lines("rests", 1)?;
    take_turn(&tested)?;
    let before = eventually("the agent to have measured everything", || {
        let figures = Figures::read(t)?;
        let layer = figures.number("pods[limited].containers[main].rootfs.usedBytes");
        ensure!(layer >= Some(f64::from(256 << 10)), "the layer that was written to has {layer:?} bytes");
        for part in [
            "pods[limited].volume[data].usedBytes",
            "pods[pair].containers[main].rootfs.usedBytes",
            "pods[pair].containers[side].rootfs.usedBytes",
            "pods[probed].containers[main].rootfs.usedBytes",
        ] {
            ensure!(figures.number(part) > Some(0.0), "it lacks {part}");
        }
        ensure!(figures.mentions("prober_probe_total") && !figures.mentions("passer-by"), "it lags behind");
        Ok(figures)
    })?;

    let agree_with = |earlier: &Figures, who: &str| {
        eventually(&format!("{who} to agree with its predecessor"), || {
            let later = Figures::read(t)?;
            let differences = comparison::differences(earlier, &later, t.has_cgroup_v2());
            ensure!(differences.is_empty(), "{} figures differ:\n{}", differences.len(), differences.join("\n"));
            Ok(later)
        })
    };
    take_turn(&stock)?;
    let between = agree_with(&before, "the stock kubelet")?;
    take_turn(&tested)?;
    agree_with(&between, "the agent").map(drop)
}
