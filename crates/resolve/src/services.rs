//! The variables that tell a container where services are (`envvars.FromServices`).

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_api::{ServiceAddress, ServiceAddressPort};

/// The variables of these services. Where two have one name, the later wins.
pub(crate) fn variables(services: &[Arc<ServiceAddress>]) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for service in services {
        let (prefix, ip) = (shouted(&service.name), &service.cluster_ip);
        let mut set = |suffix: &str, value: String| variables.insert(format!("{prefix}_{suffix}"), value);
        set("SERVICE_HOST", ip.clone());
        if let Some(first) = service.ports.first() {
            set("SERVICE_PORT", first.port.to_string());
            set("PORT", url(ip, first));
        }
        for port in &service.ports {
            if let Some(name) = port.name.as_deref().filter(|name| !name.is_empty()) {
                set(&format!("SERVICE_PORT_{}", shouted(name)), port.port.to_string());
            }
            let link = format!("PORT_{}_{}", port.port, port.protocol);
            set(&link, url(ip, port));
            set(&format!("{link}_PROTO"), port.protocol.to_ascii_lowercase());
            set(&format!("{link}_PORT"), port.port.to_string());
            set(&format!("{link}_ADDR"), ip.clone());
        }
    }
    variables
}

fn shouted(name: &str) -> String {
    name.to_ascii_uppercase().replace('-', "_")
}

fn url(ip: &str, port: &ServiceAddressPort) -> String {
    let host = if ip.contains(':') { format!("[{ip}]") } else { ip.to_owned() };
    format!("{}://{host}:{}", port.protocol.to_ascii_lowercase(), port.port)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn names_every_port() {
        let ports = object(json!([{"name": "dns-udp", "port": 53, "protocol": "UDP"}, {"port": 80}]));
        let service = Arc::new(ServiceAddress { name: "my-dns".into(), cluster_ip: "fd00::a".into(), ports });
        let lines: Vec<_> = variables(&[service]).iter().map(|(key, value)| format!("{key}={value}")).collect();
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
