//! Links a release build with scripts that keep unused code out of memory: `hot.ld` gathers what a working node runs,
//! and `layout.ld` groups the rest by feature.

fn main() {
    for script in ["hot.ld", "layout.ld"] {
        println!("cargo::rerun-if-changed={script}");
        if std::env::var("PROFILE").is_ok_and(|profile| profile == "release") {
            println!("cargo::rustc-link-arg-bins=-T{}/{script}", env!("CARGO_MANIFEST_DIR"));
        }
    }
}
