//! Packs the files of the built-in templates that have a Dockerfile, for the engine to embed.

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    for name in ["docker", "code-interpreter-v1"] {
        let source = Path::new("../../templates").join(name);
        println!("cargo::rerun-if-changed={}", source.display());
        let mut tar = tar::Builder::new(File::create(PathBuf::from(std::env::var("OUT_DIR")?).join(name))?);
        tar.mode(tar::HeaderMode::Deterministic);
        tar.append_dir_all(".", source)?;
        tar.finish()?;
    }
    Ok(())
}
