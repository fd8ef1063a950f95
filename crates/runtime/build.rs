//! Builds the guest as a static program, for the runtime to embed.
//!
//! Cargo has no stable way to depend on another crate's binary, so this runs a second cargo.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../guest", "../protocol", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    // OUT_DIR is <target dir>/<profile>/build/<crate>/out, and all profiles can share one guest.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let directory = out.ancestors().nth(4).unwrap_or(&out).join("embedded");
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package=hibernal-guest", "--profile=guest", "--target", &target, "--target-dir"])
        .arg(&directory)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("cannot build the guest".into());
    }
    std::fs::copy(directory.join(target).join("guest/hibernal-guest"), out.join("guest"))?;
    Ok(())
}
