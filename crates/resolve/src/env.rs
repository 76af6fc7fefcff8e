//! A container's environment and command line (`makeEnvironmentVariables`).

use std::collections::{BTreeMap, BTreeSet};

use ferrolet_backend::{
    OrEmpty, PodExt, Process,
    api::{Container, EnvFromSource, EnvVar, EnvVarSource, Pod, VolumeMount},
};

use crate::{
    Budget, Placement,
    downward::{self, NodeLimits},
    expand,
    services::Links,
    source::{Found, Kind, Source},
};

/// The objects that these variables come from.
pub(crate) fn sources<'a>(env_from: &'a [EnvFromSource], env: &'a [EnvVar]) -> impl Iterator<Item = Source<'a>> {
    let keyed = env.iter().filter_map(|variable| keyed_source(variable.value_from.as_ref()?));
    env_from.iter().filter_map(whole_source).chain(keyed.map(|(source, _)| source))
}

fn whole_source(from: &EnvFromSource) -> Option<Source<'_>> {
    let config_map = from.config_map_ref.as_ref().map(|map| Source::new(Kind::ConfigMap, &map.name, map.optional));
    config_map.or(from.secret_ref.as_ref().map(|secret| Source::new(Kind::Secret, &secret.name, secret.optional)))
}

fn keyed_source(from: &EnvVarSource) -> Option<(Source<'_>, &str)> {
    match (&from.config_map_key_ref, &from.secret_key_ref) {
        (Some(map), _) => Some((Source::new(Kind::ConfigMap, &map.name, map.optional), &map.key)),
        (_, Some(secret)) => Some((Source::new(Kind::Secret, &secret.name, secret.optional), &secret.key)),
        (None, None) => None,
    }
}

/// All that a container's process is made from.
pub(crate) struct Inputs<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub placement: &'a Placement,
    pub found: &'a Found,
    pub services: Links,
    /// The command line and sub-paths can refer to these, but other variables cannot (`GenerateRunContainerOptions`).
    pub devices: &'a BTreeMap<String, String>,
}

impl Inputs<'_> {
    pub(crate) fn process(self) -> Result<Process, String> {
        let budget = &mut Budget::default();
        let env = self.environment(budget)?;
        let own_or_service = |name: &str| env.get(name).or_else(|| self.services.get(name));
        let lookup = |name: &str| own_or_service(name).or(self.devices.get(name).map(String::as_bytes));
        let mut words = |words: &[String]| -> Result<Vec<String>, String> {
            words.iter().map(|word| expand_text(word, &mut |name| lookup(name), budget)).collect()
        };
        let (command, args) = (words(self.container.command.or_empty())?, words(self.container.args.or_empty())?);
        let mounts = self.container.volume_mounts.or_empty();
        let sub_paths = mounts.iter().map(|mount| sub_path(mount, &lookup, budget)).collect::<Result<_, _>>()?;

        let mut devices = self.devices.clone();
        devices.retain(|name, _| own_or_service(name).is_none());
        let Environment { variables: mut env, positions } = env;
        let services = self.services.into_variables().into_iter().filter(|(name, _)| !positions.contains_key(name));
        env.extend(services.chain(devices).map(|(name, value)| (name, value.into_bytes())));
        Ok(Process { command, args, env, sub_paths })
    }

    /// The variables that the container declares.
    fn environment(&self, budget: &mut Budget) -> Result<Environment, String> {
        let mut env = Environment::default();
        for from in self.container.env_from.or_empty() {
            let Some(source) = whole_source(from) else { continue };
            let prefix = from.prefix.as_deref().unwrap_or_default();
            for (key, value) in self.found.get(source)?.iter().flat_map(|object| object.variables()) {
                let name = format!("{prefix}{key}");
                budget.spend(name.len() + value.len()).map_err(|error| error.to_string())?;
                env.set(name, value.to_vec());
            }
        }
        for variable in self.container.env.or_empty() {
            let value = match (variable.value.as_deref().unwrap_or_default(), &variable.value_from) {
                ("", Some(from)) => match self.value_from(&variable.name, from)? {
                    Some(value) => budget.spend(value.len()).map(|()| value),
                    None => continue,
                },
                (text, _) => expand(text, &mut |name| env.get(name).or_else(|| self.services.get(name)), budget),
            };
            env.set(variable.name.clone(), value.map_err(|error| error.to_string())?);
        }
        Ok(env)
    }

    /// Nothing if the source or its key is missing and optional.
    fn value_from(&self, name: &str, from: &EnvVarSource) -> Result<Option<Vec<u8>>, String> {
        if let Some((source, key)) = keyed_source(from) {
            let value = self.found.get(source)?.and_then(|object| object.variable(key));
            if value.is_none() && !source.optional {
                let namespace = self.pod.namespace();
                return Err(format!("couldn't find key {key} in {:?} {namespace}/{}", source.kind, source.name));
            }
            return Ok(value.map(<[u8]>::to_vec));
        }
        let text = if let Some(field) = &from.field_ref {
            downward::runtime_field(self.pod, &field.field_path, self.placement)?
        } else if let Some(selector) = &from.resource_field_ref {
            downward::resource(self.pod, Some(self.container), selector, NodeLimits::of(&self.placement.allocatable))?
        } else {
            return Err(format!("variable {name} has a valueFrom source that this node does not support"));
        };
        Ok(Some(text.into_bytes()))
    }
}

/// Variables in the order in which they were first set.
#[derive(Default)]
struct Environment {
    variables: Vec<(String, Vec<u8>)>,
    positions: BTreeMap<String, usize>,
}

impl Environment {
    fn get(&self, name: &str) -> Option<&[u8]> {
        self.positions.get(name).map(|position| &*self.variables[*position].1)
    }

    fn set(&mut self, name: String, value: Vec<u8>) {
        if let Some(position) = self.positions.get(&name) {
            self.variables[*position].1 = value;
        } else {
            self.positions.insert(name.clone(), self.variables.len());
            self.variables.push((name, value));
        }
    }
}

fn expand_text<'a>(
    text: &str,
    lookup: &mut dyn FnMut(&str) -> Option<&'a [u8]>,
    budget: &mut Budget,
) -> Result<String, String> {
    let expanded = expand(text, lookup, budget).map_err(|error| error.to_string())?;
    Ok(String::from_utf8_lossy(&expanded).into_owned())
}

/// An empty variable would widen the mount to its parent, so it is an error (`ExpandContainerVolumeMounts`).
fn sub_path<'a>(
    mount: &VolumeMount,
    variable: &dyn Fn(&str) -> Option<&'a [u8]>,
    budget: &mut Budget,
) -> Result<String, String> {
    let Some(expression) = mount.sub_path_expr.as_deref().filter(|expression| !expression.is_empty()) else {
        return Ok(mount.sub_path.clone().unwrap_or_default());
    };
    let mut missing = BTreeSet::new();
    let mut lookup = |name: &str| {
        let value = variable(name).filter(|value| !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value
    };
    let path = expand_text(expression, &mut lookup, budget)?;
    if missing.is_empty() { Ok(path) } else { Err(format!("missing value for {}", Vec::from_iter(missing).join(", "))) }
}

#[cfg(test)]
mod tests {
    use ferrolet_api::ServiceAddress;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{found, pod, seeded};

    fn process(container: Value) -> Result<Process, String> {
        process_with(container, &BTreeMap::new())
    }

    fn process_with(mut container: Value, devices: &BTreeMap<String, String>) -> Result<Process, String> {
        container["name"] = json!("app");
        let pod = pod(json!({"containers": [container]}));
        let database = ServiceAddress { name: "db".into(), cluster_ip: "10.0.0.9".into(), ports: Vec::new() };
        let services = Links::of(&[database.into()]);
        let (container, placement) = (&pod.containers()[0], &Placement::default());
        Inputs { pod: &pod, container, placement, found: &found(), services, devices }.process()
    }

    fn lines(process: &Process) -> Vec<String> {
        process.env.iter().map(|(name, value)| format!("{name}={}", value.escape_ascii())).collect()
    }

    #[test]
    fn later_variables_win_and_services_fill_in() {
        let process = process(json!({
            "envFrom": [
                {"configMapRef": {"name": "settings"}},
                {"prefix": "S_", "secretRef": {"name": "login"}},
                {"secretRef": {"name": "settings", "optional": true}},
            ],
            "env": [
                {"name": "EARLY", "value": "$(color) $(LATE) $(DB_SERVICE_HOST)"},
                {"name": "color", "value": "dark-$(color)"},
                {"name": "LATE", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "raw"}}},
                {"name": "color", "valueFrom": {"secretKeyRef": {"name": "login", "key": "no", "optional": true}}},
                {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                {"name": "BARE"},
            ],
            "command": ["run", "$(LATE)"],
            "args": ["$(DB_SERVICE_HOST):$(color)", "$$(POD)"],
            "volumeMounts": [
                {"name": "v", "mountPath": "/a"},
                {"name": "v", "mountPath": "/b", "subPath": "$(POD)"},
                {"name": "v", "mountPath": "/c", "subPathExpr": "logs/$(POD)"},
            ],
        }))
        .unwrap();
        let expected = [
            "color=dark-blue",
            "raw=$(color)",
            "S_password=\\xff\\xfe",
            "EARLY=blue $(LATE) 10.0.0.9",
            "LATE=$(color)",
            "POD=web",
            "BARE=",
            "DB_SERVICE_HOST=10.0.0.9",
        ];
        assert_eq!(lines(&process), expected);
        assert_eq!(process.command, ["run", "$(color)"]);
        assert_eq!(process.args, ["10.0.0.9:dark-blue", "$(POD)"]);
        assert_eq!(process.sub_paths, ["", "$(POD)", "logs/web"]);
    }

    #[test]
    fn the_variables_of_devices_come_last_and_reach_the_command_line() {
        let devices = ["GPU", "OWN", "DB_SERVICE_HOST"].map(|name| (name.to_owned(), "device".to_owned())).into();
        let container = json!({
            "env": [{"name": "OWN", "value": "own $(GPU)"}],
            "args": ["$(GPU)", "$(OWN)", "$$(GPU)"],
            "volumeMounts": [{"name": "v", "mountPath": "/a", "subPathExpr": "$(GPU)"}],
        });
        let process = process_with(container, &devices).unwrap();
        assert_eq!(lines(&process), ["OWN=own $(GPU)", "DB_SERVICE_HOST=10.0.0.9", "GPU=device"]);
        assert_eq!(process.args, ["device", "own $(GPU)", "$(GPU)"]);
        assert_eq!(process.sub_paths, ["device"]);
    }

    #[test]
    fn says_what_is_missing() {
        let from = |source| json!({"env": [{"name": "X", "valueFrom": source}]});
        for (container, expected) in [
            (json!({"envFrom": [{"configMapRef": {"name": "login"}}]}), "configmap \"login\" not found"),
            (from(json!({"secretKeyRef": {"name": "no", "key": "k"}})), "secret \"no\" not found"),
            (from(json!({"secretKeyRef": {"name": "login", "key": "k"}})), "couldn't find key k in Secret shop/login"),
            (
                from(json!({"configMapKeyRef": {"name": "settings", "key": "logo"}})),
                "couldn't find key logo in ConfigMap shop/settings",
            ),
            (
                from(json!({"fileKeyRef": {"volumeName": "v", "path": "p", "key": "k"}})),
                "variable X has a valueFrom source that this node does not support",
            ),
            (
                json!({"env": [{"name": "B"}], "volumeMounts": [{"name": "v", "mountPath": "/", "subPathExpr": "$(B)$(A)"}]}),
                "missing value for A, B",
            ),
        ] {
            assert_eq!(process(container).unwrap_err(), expected);
        }
    }

    #[test]
    fn refuses_a_doubling_chain() {
        let mut env = vec![json!({"name": "X", "value": "ha"})];
        env.extend(vec![json!({"name": "X", "value": "$(X)$(X)"}); 100]);
        assert!(process(json!({"env": env})).unwrap_err().contains("exceed 6 MiB"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_name_appears_once_with_its_last_value(
            declared in prop::collection::vec(("A|B|C|DB_SERVICE_HOST", "[a-z]{0,3}"), 0..8),
        ) {
            let env: Vec<_> = declared.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
            let mut actual = process(json!({"env": env})).unwrap().env;
            actual.sort();
            let mut expected = BTreeMap::from([("DB_SERVICE_HOST".to_owned(), b"10.0.0.9".to_vec())]);
            expected.extend(declared.into_iter().map(|(name, value)| (name, value.into_bytes())));
            prop_assert_eq!(actual, Vec::from_iter(expected));
        }
    }
}
