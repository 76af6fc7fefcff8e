//! Links a release build with `layout.ld`, which groups the code by feature to keep unused ones out of memory.

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    if std::env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
