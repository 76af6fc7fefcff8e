//! The variables that tell a container where services are (`envvars.FromServices`).

use std::sync::Arc;

use ferrolet_api::{ServiceAddress, ServiceAddressPort};

/// Variables by name. A large namespace has tens of thousands, so each is made once and then only moved.
pub(crate) struct Links(Vec<(String, String)>);

impl Links {
    /// Where two variables have one name, the later wins.
    pub(crate) fn of(services: &[Arc<ServiceAddress>]) -> Self {
        let mut variables = Vec::new();
        for service in services {
            let (prefix, ip) = (shouted(&service.name), &service.cluster_ip);
            let mut set = |name: [&str; 3], value: String| variables.push((name.concat(), value));
            set([&prefix, "_SERVICE_HOST", ""], ip.clone());
            if let Some(first) = service.ports.first() {
                set([&prefix, "_SERVICE_PORT", ""], first.port.to_string());
                set([&prefix, "_PORT", ""], url(ip, first));
            }
            for port in &service.ports {
                let number = port.port.to_string();
                if let Some(name) = port.name.as_deref().filter(|name| !name.is_empty()) {
                    set([&prefix, "_SERVICE_PORT_", &shouted(name)], number.clone());
                }
                let link = ["_PORT_", &number, "_", &port.protocol].concat();
                set([&prefix, &link, ""], url(ip, port));
                set([&prefix, &link, "_ADDR"], ip.clone());
                set([&prefix, &link, "_PORT"], number);
                set([&prefix, &link, "_PROTO"], port.protocol.to_ascii_lowercase());
            }
        }
        variables.sort_by(|one, other| one.0.cmp(&other.0));
        variables.dedup_by(|later, earlier| {
            let same = later.0 == earlier.0;
            if same {
                std::mem::swap(later, earlier);
            }
            same
        });
        Self(variables)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&[u8]> {
        let place = self.0.binary_search_by(|(known, _)| known.as_str().cmp(name)).ok()?;
        Some(self.0[place].1.as_bytes())
    }

    pub(crate) fn into_variables(self) -> Vec<(String, String)> {
        self.0
    }
}

fn shouted(name: &str) -> String {
    name.to_ascii_uppercase().replace('-', "_")
}

fn url(ip: &str, port: &ServiceAddressPort) -> String {
    let (open, close) = if ip.contains(':') { ("://[", "]:") } else { ("://", ":") };
    [&port.protocol.to_ascii_lowercase(), open, ip, close, &port.port.to_string()].concat()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn the_later_of_two_variables_with_one_name_wins() {
        let service = |name: &str, ip: &str| {
            Arc::new(ServiceAddress { name: name.into(), cluster_ip: ip.into(), ports: object(json!([{"port": 80}])) })
        };
        let links = Links::of(&[service("db", "10.0.0.1"), service("db-service", "10.0.0.2")]);
        assert_eq!(links.get("DB_SERVICE_PORT"), Some(&b"tcp://10.0.0.2:80"[..]));
        assert_eq!(links.into_variables().len(), 13);
    }

    #[test]
    fn names_every_port() {
        let ports = object(json!([{"name": "dns-udp", "port": 53, "protocol": "UDP"}, {"port": 80}]));
        let service = Arc::new(ServiceAddress { name: "my-dns".into(), cluster_ip: "fd00::a".into(), ports });
        let lines: Vec<_> = Links::of(&[service]).0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let expected = [
            "MY_DNS_PORT=udp://[fd00::a]:53",
            "MY_DNS_PORT_53_UDP=udp://[fd00::a]:53",
            "MY_DNS_PORT_53_UDP_ADDR=fd00::a",
            "MY_DNS_PORT_53_UDP_PORT=53",
            "MY_DNS_PORT_53_UDP_PROTO=udp",
            "MY_DNS_PORT_80_TCP=tcp://[fd00::a]:80",
            "MY_DNS_PORT_80_TCP_ADDR=fd00::a",
            "MY_DNS_PORT_80_TCP_PORT=80",
            "MY_DNS_PORT_80_TCP_PROTO=tcp",
            "MY_DNS_SERVICE_HOST=fd00::a",
            "MY_DNS_SERVICE_PORT=53",
            "MY_DNS_SERVICE_PORT_DNS_UDP=53",
        ];
        assert_eq!(lines, expected);
    }
}
