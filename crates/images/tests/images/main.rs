//! The store against a registry of the tests' own, and against archives that they build.
//!
//! The store starts this program again for each pull, so it has a `main` of its own. The stores are on a tmpfs in a
//! private mount namespace, which needs root.

#![expect(clippy::unwrap_used, reason = "tests")]

mod archives;
mod builder;
mod faults;
mod fixture;
mod layers;
mod logins;
mod model;
mod pulls;
mod registry;
mod store;

use std::{net::TcpListener, process::ExitCode};

use libtest_mimic::{Arguments, Trial};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};

type Case = (&'static str, fn());

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
use cases;

fn main() -> ExitCode {
    if let Some(code) = ferrolet_images::helper_main() {
        return code;
    }
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        isolate();
    }
    let areas =
        [archives::CASES, faults::CASES, layers::CASES, logins::CASES, model::CASES, pulls::CASES, store::CASES];
    let trial = |&(name, case): &Case| {
        let run = move || {
            case();
            Ok(())
        };
        Trial::test(name.trim_start_matches("images::"), run).with_ignored_flag(!is_root)
    };
    libtest_mimic::run(&Arguments::from_args(), areas.into_iter().flatten().map(trial).collect()).exit_code()
}

/// Gives the tests their own mounts, and a proxy that reaches nothing but their own servers.
#[expect(unsafe_code, reason = "namespaces and the environment are the whole process's")]
fn isolate() {
    let proxy = TcpListener::bind("127.0.0.1:0").expect("a port for the proxy");
    let url = format!("http://proxy-user:proxy-password@{}", proxy.local_addr().expect("the proxy's address"));
    // SAFETY: there is no other thread yet.
    unsafe {
        unshare_unsafe(UnshareFlags::NEWNS).expect("a mount namespace");
        for name in ["NO_PROXY", "no_proxy", "https_proxy", "SSL_CERT_DIR"] {
            std::env::remove_var(name);
        }
        std::env::set_var("HTTPS_PROXY", url);
        std::env::set_var("SSL_CERT_FILE", fixture::system_authority());
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).expect("private mounts");
    mount("tmpfs", fixture::ROOM, "tmpfs", MountFlags::empty(), None).expect("a tmpfs");
    let unrelated = rcgen::generate_simple_self_signed(["unrelated.test".to_owned()]).expect("a certificate");
    std::fs::write(fixture::system_authority(), unrelated.cert.pem()).expect("the system's authorities");
    std::thread::spawn(move || registry::serve_proxy(&proxy));
}
