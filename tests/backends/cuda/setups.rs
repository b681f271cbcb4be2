//! Which driver and which NVRTC are chosen, among stand-ins for them. Each case runs in a process of its own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use mxpred::backend::{self, Device, Options};

use crate::harness::{Net, optimized};

/// Holds the generation of the stand-in's card.
const GENERATION: &str = "STAND_IN_GENERATION";

/// A folder in which `path` is the library search path, and `home` is `CUDA_HOME`.
struct Setup(PathBuf);

impl Setup {
    fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("mxpred-{name}-{}", std::process::id())))
    }

    fn build(self, file: &str, version: u32, is_stub: bool) -> Self {
        let file = self.0.join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        let source = self.0.join("stand_in.c");
        fs::write(&source, include_str!("stand_in.c")).unwrap();
        let oldest = if version < 13000 { 50 } else { 75 };
        let macros =
            [format!("-DVERSION={version}"), format!("-DSTUB={}", u8::from(is_stub)), format!("-DOLDEST={oldest}")];
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror"]).args(macros).arg(source).arg("-o").arg(file);
        assert!(compiler.status().unwrap().success());
        self
    }

    fn with(self, file: &str, version: u32) -> Self {
        self.build(file, version, false)
    }

    /// NVRTC 13.0 under every name, so that no copy that the machine has is found.
    fn with_nvrtc_13(self) -> Self {
        self.with("path/libnvrtc.so.13", 13000).with("path/libnvrtc.so.12", 13000).with("path/libnvrtc.so", 13000)
    }

    /// Asserts how building a network for a card of this generation ends.
    fn assert_fails_with(&self, generation: u32, expected: &str) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "cuda::setups::the_toolkits_stub_loses_to_the_driver", "--nocapture"]);
        child.env(GENERATION, generation.to_string()).env_remove("CUDA_PATH").env_remove("CONDA_PREFIX");
        child.env("LD_LIBRARY_PATH", self.0.join("path")).env("CUDA_HOME", self.0.join("home"));
        let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(printed.contains(expected), "expected {expected:?} in: {printed}");
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

fn print_how_building_fails() {
    let net = Net::new(0);
    let output = net.input(&[3]).exp().unwrap();
    let graph = optimized(net.finish(&[output]).0);
    let plan = backend::open(Device::Cuda, &Options::default()).and_then(|backend| backend.compile(&graph));
    println!("{}", plan.err().unwrap());
}

/// The stand-in driver also refuses streams outside the relaxed capture mode. This test doubles as the child process.
#[test]
fn the_toolkits_stub_loses_to_the_driver() {
    if std::env::var_os(GENERATION).is_some() {
        return print_how_building_fails();
    }
    let setup =
        Setup::new("stub").build("path/libcuda.so", 13000, true).with("path/libcuda.so.1", 13000).with_nvrtc_13();
    setup.assert_fails_with(90, "NVRTC 13.0 failed: --gpu-architecture=sm_90a");
    setup.assert_fails_with(120, "NVRTC 13.0 failed: --gpu-architecture=compute_90");
}

#[test]
fn an_nvrtc_that_does_not_suit_is_named_with_the_reason() {
    let setup = Setup::new("unsuited").with("path/libcuda.so.1", 12040).with_nvrtc_13();
    setup.assert_fails_with(80, "NVRTC 13.0 is too new for the driver, which supports CUDA 12.4");
    setup.with("path/libcuda.so.1", 13000).assert_fails_with(50, "NVRTC 13.0 no longer compiles for this GPU (sm_50)");
}

#[test]
fn an_nvrtc_that_suits_is_found_behind_one_that_does_not() {
    for folder in ["path", "home/lib64", "home/lib", "home/targets/x86_64-linux/lib"] {
        let setup = Setup::new("suited").with("path/libcuda.so.1", 12040).with_nvrtc_13();
        let setup = setup.with(&format!("{folder}/libnvrtc.so.12"), 12080);
        setup.assert_fails_with(80, "NVRTC 12.8 failed: --gpu-architecture=sm_80");
        setup.with("path/libcuda.so.1", 13000).assert_fails_with(50, "NVRTC 12.8 failed: --gpu-architecture=sm_50");
    }
}
