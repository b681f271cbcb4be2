//! Link options of the shared library, and a name for how this build packs weights.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const PACKING_SOURCES: &str = "src/backend";

fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash_files(path, hasher))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // Our threads and fork handlers outlive `dlclose`, so their code must too.
    if matches!(std::env::var("CARGO_CFG_TARGET_OS").as_deref(), Ok("linux" | "android")) {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
    // Weights in the disk cache suit only the code that packed them.
    println!("cargo::rerun-if-changed={PACKING_SOURCES}");
    let mut hasher = DefaultHasher::new();
    hash_files(Path::new(PACKING_SOURCES), &mut hasher)?;
    println!("cargo::rustc-env=MXPRED_PACKING_HASH={:016x}", hasher.finish());
    Ok(())
}
