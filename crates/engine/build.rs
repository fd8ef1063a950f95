//! Packs the files of the built-in templates that have a Dockerfile, for the engine to embed.

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

fn main() -> Result<(), Box<dyn Error>> {
    for name in ["docker", "code-interpreter-v1"] {
        let source = Path::new("../../templates").join(name);
        println!("cargo::rerun-if-changed={}", source.display());
        let mut tar = tar::Builder::new(File::create(PathBuf::from(std::env::var("OUT_DIR")?).join(name))?);
        tar.mode(tar::HeaderMode::Deterministic);
        let is_source = |entry: &DirEntry| entry.file_name() != "__pycache__";
        for entry in
            WalkDir::new(&source).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_source)
        {
            let path = entry?.into_path();
            tar.append_path_with_name(&path, path.strip_prefix(&source)?)?;
        }
        tar.finish()?;
    }
    Ok(())
}
