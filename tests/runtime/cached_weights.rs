//! Packed weights in a cache folder that the caller names.

#![cfg(target_os = "linux")]

use std::fs;
use std::path::{Path, PathBuf};

use mxpred::Result;
use mxpred::runtime::{Builder, Model, Predictor, TensorRef};

const ROWS: usize = 32;

fn digits() -> Result<Builder> {
    let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/models/digits"));
    let model = Model::from_files(Some(&folder.join("digits-symbol.json")), &folder.join("digits-0000.params"))?;
    Ok(model.predictor().input("data", &[ROWS, 64]))
}

fn answer(predictor: &Predictor) -> Result<Vec<f32>> {
    let images: Vec<f32> = (0..ROWS * 64).map(|index| (index * 7 % 17) as f32).collect();
    predictor.submit(&[TensorRef::new("data", &[ROWS, 64], &images)], None)?.output(0)
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache.join("weights")).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn is_mapped(file: &Path) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().lines().any(|line| line.ends_with(file.to_str().unwrap()))
}

#[test]
fn later_predictors_map_the_weights_and_damage_changes_no_answer() -> Result<()> {
    let cache = std::env::temp_dir().join(format!("mxpred-weights-{}", std::process::id()));
    let build = || digits()?.cache_dir(&cache).build();
    let expected = answer(&digits()?.cache_dir(&cache).cache_limit_mb(0).build()?)?;
    assert!(entries(&cache).is_empty());

    assert_eq!(answer(&build()?)?, expected);
    let files = entries(&cache);
    let warm = build()?;
    assert!(!files.is_empty() && files.iter().all(|file| is_mapped(file)));
    assert_eq!(answer(&warm)?, expected);
    drop(warm);

    for file in &files {
        let mut bytes = fs::read(file).unwrap();
        bytes[1000..2000].fill(0x40);
        fs::write(file, bytes).unwrap();
    }
    let repairing = build()?;
    assert!(!files.iter().any(|file| is_mapped(file)));
    assert_eq!(answer(&repairing)?, expected);
    let repaired = build()?;
    assert!(files.iter().all(|file| is_mapped(file)));

    // Other weights under the same name find nothing of these.
    repaired.set_input("fc1_weight", &[0f32; 128 * 64])?;
    assert_ne!(answer(&repaired)?, expected);
    fs::remove_dir_all(cache).unwrap();
    Ok(())
}
