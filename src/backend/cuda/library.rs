//! Kernels to functions on a GPU: from this process's memory, else from the disk cache, else from the compiler.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::compiler::Compiler;
use super::driver::{self, Function, Gpu};
use super::kernel::{Kernel, SOURCES_HASH};
use super::workers;
use crate::Result;
use crate::backend::disk_cache::DiskCache;
use crate::lock::lock;

/// For each GPU's number.
type Loaded = HashMap<usize, HashMap<Kernel, Function>>;

fn loaded() -> MutexGuard<'static, Loaded> {
    static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
    lock(&LOADED)
}

pub struct Library {
    gpu: &'static Gpu,
    compiler: Compiler,
    /// What a compiled kernel depends on besides its own text.
    toolchain: String,
    disk: DiskCache,
}

impl Library {
    pub fn new(gpu: &'static Gpu, disk: DiskCache) -> Result<Self> {
        let compiler = Compiler::choose(gpu.card.generation, driver::start()?)?;
        let toolchain = format!("{:x} {} {:?}", *SOURCES_HASH, compiler.architecture, compiler.nvrtc.version);
        Ok(Self { gpu, compiler, toolchain, disk })
    }

    pub fn read_cached(&self, key: &str) -> Option<Vec<u8>> {
        self.disk.read(&format!("{}\n{key}", self.toolchain))
    }

    pub fn write_cached(&self, key: &str, content: &[u8]) {
        self.disk.write(&format!("{}\n{key}", self.toolchain), content);
    }

    pub fn find(&self, kernel: &Kernel) -> Option<Function> {
        loaded().get(&self.gpu.number)?.get(kernel).copied()
    }

    /// A kernel that [`Self::load`] was given.
    pub fn get(&self, kernel: &Kernel) -> Result<Function> {
        self.find(kernel).ok_or_else(|| error!(Internal, "the {} kernel was never loaded", kernel.name))
    }

    /// Loads those that are missing, compiling several at a time.
    pub fn load<'a>(&self, kernels: impl IntoIterator<Item = &'a Kernel>) -> Result<()> {
        let distinct: HashSet<&Kernel> = kernels.into_iter().collect();
        let missing: Vec<&Kernel> = distinct.into_iter().filter(|kernel| self.find(kernel).is_none()).collect();
        workers::map(&missing, |kernel| {
            let key = kernel.source();
            let image = match self.read_cached(&key) {
                Some(image) => image,
                None => {
                    let (image, _) = self.compiler.compile(kernel, &[])?;
                    self.write_cached(&key, &image);
                    image
                }
            };
            let entry = CString::new(kernel.entry()).expect("kernel names are plain words");
            // SAFETY: the image is the compiler's, straight from it or under a checksum.
            let function = unsafe { Function::load(self.gpu, &image, &entry) }?;
            loaded().entry(self.gpu.number).or_default().entry((*kernel).clone()).or_insert(function);
            Ok(())
        })
        .map(drop)
    }
}
