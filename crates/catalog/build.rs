//! The migrations are embedded by a macro, which cannot tell cargo to watch their directory.

fn main() {
    println!("cargo::rerun-if-changed=migrations");
}
