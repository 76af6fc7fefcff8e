//! A pod's resolver configuration.

use std::{collections::HashSet, net::IpAddr, path::PathBuf};

use ferrolet_backend::{OrEmpty, PodExt, api::Pod};
use ferrolet_formats::go_quote;

const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const LONGEST_SEARCH: usize = 253;
const LONGEST_SEARCH_LINE: usize = 2048;

/// The settings that pods' resolvers are made from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DnsSettings {
    /// `clusterDNS`.
    pub cluster_servers: Vec<IpAddr>,
    /// `clusterDomain`.
    pub cluster_domain: String,
    /// `resolvConf`, unless it is empty.
    pub resolv_conf: Option<PathBuf>,
}

/// The content of a `resolv.conf`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dns {
    /// Name servers.
    pub servers: Vec<String>,
    /// Search domains.
    pub searches: Vec<String>,
    /// Options, as `name` or `name:value`.
    pub options: Vec<String>,
    /// Where this is not what the pod asked for: the reasons and messages of warning events.
    pub warnings: Vec<(&'static str, String)>,
}

impl Dns {
    /// `GetPodDNS`. `node_file` is the content of [`DnsSettings::resolv_conf`].
    pub fn of(pod: &Pod, settings: &DnsSettings, node_file: Option<&str>) -> Self {
        let mut dns = Self::parse(node_file.unwrap_or("nameserver 127.0.0.1"));
        let policy = pod.spec().dns_policy.as_deref().unwrap_or("ClusterFirst");
        let wants_cluster = policy == "ClusterFirstWithHostNet" || policy == "ClusterFirst" && !pod.host_network();
        if policy == "None" {
            dns = Self::default();
        } else if wants_cluster && !settings.cluster_servers.is_empty() {
            dns.servers = settings.cluster_servers.iter().map(IpAddr::to_string).collect();
            dns.options = vec!["ndots:5".into()];
            let domain = &settings.cluster_domain;
            if !domain.is_empty() {
                dns.searches
                    .splice(..0, [format!("{}.svc.{domain}", pod.namespace()), format!("svc.{domain}"), domain.into()]);
            }
        } else {
            if wants_cluster {
                let message = format!(
                    "pod: {}. kubelet does not have ClusterDNS IP configured and cannot create Pod using \
                     \"ClusterFirst\" policy. Falling back to \"Default\" policy.",
                    go_quote(&pod.to_ref().to_string())
                );
                dns.warnings.push(("MissingClusterDNS", message));
            }
            // An empty configuration would make the runtime copy the node's.
            if node_file.is_none() {
                dns.searches = vec![".".into()];
            }
        }
        if let Some(config) = &pod.spec().dns_config {
            dns.servers.extend_from_slice(config.nameservers.or_empty());
            dns.searches.extend_from_slice(config.searches.or_empty());
            for option in config.options.or_empty() {
                let name = option.name.clone().unwrap_or_default();
                dns.set_option(match option.value.as_deref() {
                    None | Some("") => name,
                    Some(value) => format!("{name}:{value}"),
                });
            }
        }
        dns.fit_limits();
        dns
    }

    fn parse(text: &str) -> Self {
        let mut dns = Self::default();
        for mut words in text.lines().map(str::split_whitespace) {
            match words.next() {
                Some("nameserver") => dns.servers.extend(words.next().map(String::from)),
                Some("search") => {
                    let domains = words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty());
                    dns.searches = domains.map(String::from).collect();
                }
                Some("options") => words.for_each(|word| dns.set_option(word.into())),
                _ => {}
            }
        }
        dns
    }

    fn set_option(&mut self, option: String) {
        match self.options.iter_mut().find(|old| old.split(':').next() == option.split(':').next()) {
            Some(old) => *old = option,
            None => self.options.push(option),
        }
    }

    /// Resolvers ignore or choke on more.
    fn fit_limits(&mut self) {
        for list in [&mut self.servers, &mut self.searches] {
            let mut seen = HashSet::new();
            list.retain(|item| seen.insert(item.clone()));
        }
        if self.servers.len() > MOST_SERVERS {
            self.servers.truncate(MOST_SERVERS);
            let intro = "Nameserver limits were exceeded, some nameservers have been omitted";
            let message = format!("{intro}, the applied nameserver line is: {}", self.servers.join(" "));
            self.warnings.push(("DNSConfigForming", message));
        }
        let (wanted, mut length) = (self.searches.len(), 0);
        self.searches.truncate(MOST_SEARCHES);
        self.searches.retain(|domain| domain.len() <= LONGEST_SEARCH);
        self.searches.retain(|domain| {
            length += domain.len() + 1;
            length <= LONGEST_SEARCH_LINE + 1
        });
        if self.searches.len() < wanted {
            let intro = "Search Line limits were exceeded, some search paths have been omitted";
            let message = format!("{intro}, the applied search line is: {}", self.searches.join(" "));
            self.warnings.push(("DNSConfigForming", message));
        }
    }
}
