//! Which copy of NVRTC compiles the kernels, and for which architecture.

use std::collections::BTreeSet;

use super::driver::Nvrtc;
use super::kernel::{Kernel, OPTIONS, SOURCES};
use crate::Result;

const OLDEST_MAJOR_VERSION: i32 = 12;

pub struct Compiler {
    pub nvrtc: &'static Nvrtc,
    pub architecture: String,
}

impl Compiler {
    /// The first copy that has machine code for a card of `generation`, and whose code a driver of `driver_version`
    /// loads. A card that is newer than every such copy gets PTX, which its driver finishes.
    pub fn choose(generation: u32, driver_version: i32) -> Result<Self> {
        let driver_major = driver_version / 1000;
        let mut with_ptx = None;
        let mut refusals = BTreeSet::new();
        for path in Nvrtc::candidates() {
            let Some(nvrtc) = Nvrtc::open(&path) else { continue };
            let (major, minor) = nvrtc.version;
            let refusal = match nvrtc.generations.iter().filter(|&&known| known <= generation).max() {
                _ if major < OLDEST_MAJOR_VERSION => "is too old".to_owned(),
                _ if major > driver_major => {
                    format!(
                        "is too new for the driver, which supports CUDA {driver_major}.{}",
                        driver_version % 1000 / 10
                    )
                }
                None => format!("no longer compiles for this GPU (sm_{generation})"),
                Some(&known) if known == generation => {
                    // `wgmma` needs the variant for Hopper alone.
                    let suffix = if generation == 90 { "a" } else { "" };
                    return Ok(Self { nvrtc, architecture: format!("sm_{generation}{suffix}") });
                }
                Some(older) => {
                    with_ptx.get_or_insert(Self { nvrtc, architecture: format!("compute_{older}") });
                    continue;
                }
            };
            refusals.insert(format!("NVRTC {major}.{minor} {refusal}"));
        }
        if let Some(compiler) = with_ptx {
            return Ok(compiler);
        }
        ensure!(
            !refusals.is_empty(),
            Device,
            "the GPU needs NVRTC 12 or 13, and no libnvrtc is on the library search path or in $CUDA_HOME"
        );
        bail!(Device, "{}: install NVRTC 12", Vec::from_iter(refusals).join(", and "))
    }

    /// The loadable image, and the compiler's remarks.
    pub fn compile(&self, kernel: &Kernel, more_options: &[&str]) -> Result<(Vec<u8>, String)> {
        let options = [&OPTIONS, more_options].concat();
        let compiled = self.nvrtc.compile(&kernel.source(), SOURCES, &self.architecture, &options);
        compiled.map_err(|error| error.context(format!("compiling the {} kernel", kernel.name)))
    }
}
