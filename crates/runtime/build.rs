//! Builds the static guest and the CRIU plugin, for the runtime to embed.
//!
//! Cargo has no stable way to depend on another crate's binary, so this runs a second cargo.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../guest", "../protocol", "../criu-plugin", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    build("hibernal-guest", "-Ctarget-feature=+crt-static", "hibernal-guest")?;
    build("hibernal-criu-plugin", "", "libhibernal_criu_plugin.so")
}

fn build(package: &str, flags: &str, product: &str) -> Result<(), Box<dyn Error>> {
    let target = env::var("TARGET")?;
    // OUT_DIR is <target dir>/<profile>/build/<crate>/out, and all profiles can share one build.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let directory = out.ancestors().nth(4).unwrap_or(&out).join("embedded");
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package", package, "--profile=guest", "--target", &target, "--target-dir"])
        .arg(&directory)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("cannot build {package}").into());
    }
    std::fs::copy(directory.join(target).join("guest").join(product), out.join(package))?;
    Ok(())
}
