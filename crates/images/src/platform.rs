//! Which of an index's images this machine runs.

use std::fmt;

use serde::Deserialize;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: String,
}

/// The architectures and variants that a machine runs, the best first.
#[derive(Debug, Clone)]
pub(crate) struct Machine(Vec<(&'static str, &'static str)>);

impl Machine {
    pub fn this() -> Self {
        Self::new(std::env::consts::ARCH, &rustix::system::uname().machine().to_string_lossy())
    }

    /// From the program's architecture in Rust's words, and the kernel's name for the processor.
    pub fn new(program: &'static str, processor: &str) -> Self {
        const ARM: [(&str, &str); 5] = [("arm64", "v8"), ("arm", "v8"), ("arm", "v7"), ("arm", "v6"), ("arm", "v5")];
        Self(match program {
            "x86_64" => vec![("amd64", ""), ("386", "")],
            "x86" => vec![("386", "")],
            "aarch64" => ARM.into(),
            "arm" if processor.starts_with("armv5") => ARM[4..].into(),
            "arm" if processor.starts_with("armv6") => ARM[3..].into(),
            "arm" if processor.starts_with("armv7") => ARM[2..].into(),
            "arm" => ARM[1..].into(),
            "powerpc64" => vec![("ppc64le", "")],
            "loongarch64" => vec![("loong64", "")],
            same => vec![(same, "")],
        })
    }

    /// Lower is better. None if the machine cannot run it.
    pub fn rank(&self, platform: &Platform) -> Option<usize> {
        let architecture = match platform.architecture.as_str() {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            standard => standard,
        };
        let wanted = match (architecture, platform.variant.as_str()) {
            ("amd64", "v1") => ("amd64", ""),
            ("arm64", "" | "8" | "v8.0") => ("arm64", "v8"),
            ("arm", "") => ("arm", "v7"),
            exact => exact,
        };
        self.0.iter().position(|known| *known == wanted).filter(|_| platform.os == "linux")
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (architecture, variant) = self.0[0];
        Platform { os: "linux".into(), architecture: architecture.into(), variant: variant.into() }.fmt(formatter)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(format!("{}/{}/{}", self.os, self.architecture, self.variant).trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_machine_takes_the_best_that_it_can_run() {
        let all = "linux/arm/v5 linux/arm/v6 linux/386 linux/arm/v7 linux/amd64/v3 linux/arm64 linux/amd64 linux/s390x";
        for (program, processor, offered, expected) in [
            ("x86_64", "x86_64", all, Some("linux/amd64")),
            ("x86_64", "x86_64", "linux/amd64/v3 linux/386", Some("linux/386")),
            ("x86_64", "x86_64", "linux/386 linux/amd64/v1", Some("linux/amd64/v1")),
            ("x86_64", "x86_64", "windows/amd64 unknown/unknown linux/arm64", None),
            ("x86_64", "x86_64", "linux/386 linux/x86_64", Some("linux/x86_64")),
            ("aarch64", "aarch64", "linux/arm/v7 linux/aarch64", Some("linux/aarch64")),
            ("aarch64", "aarch64", "linux/arm/v7 linux/arm64/8", Some("linux/arm64/8")),
            ("aarch64", "aarch64", all, Some("linux/arm64")),
            ("aarch64", "aarch64", "linux/arm/v7 linux/arm64/v8", Some("linux/arm64/v8")),
            ("aarch64", "aarch64", "linux/arm/v6 linux/arm/v7", Some("linux/arm/v7")),
            ("arm", "aarch64", all, Some("linux/arm/v7")),
            ("arm", "armv7l", "linux/arm/v6 linux/arm", Some("linux/arm")),
            ("arm", "armv6l", all, Some("linux/arm/v6")),
            ("arm", "armv6l", "linux/arm/v7 linux/arm", None),
            ("s390x", "s390x", all, Some("linux/s390x")),
        ] {
            let rank = |name: &str| {
                let mut parts = name.split('/');
                let mut next = || parts.next().unwrap_or_default().to_owned();
                Machine::new(program, processor).rank(&Platform { os: next(), architecture: next(), variant: next() })
            };
            let best = offered.split(' ').filter_map(|name| Some((rank(name)?, name))).min();
            assert_eq!(best.map(|(_, name)| name), expected, "{program} on {processor}");
        }
    }
}
