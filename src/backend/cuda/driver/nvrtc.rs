//! The run-time compiler: where its copies are found, and calls into one. It needs no GPU and no driver.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Mutex;

use libloading::Library;

use crate::Result;
use crate::lock::lock;

/// The names of NVRTC 13 and 12.
const FILE_NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};

/// 0 for success.
type Status = i32;
type Handle = *mut c_void;
type Texts = *const *const c_char;

/// The two functions that give one of a compilation's products: its size, and its bytes.
struct Product {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Status,
    bytes: unsafe extern "C" fn(Handle, *mut u8) -> Status,
}

/// One copy of NVRTC. It stays loaded until the process ends.
pub struct Nvrtc {
    /// Major and minor.
    pub version: (i32, i32),
    /// The generations of GPU that it has machine code for.
    pub generations: Vec<u32>,
    error_text: unsafe extern "C" fn(Status) -> *const c_char,
    create: unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, i32, Texts, Texts) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    compile: unsafe extern "C" fn(Handle, i32, Texts) -> Status,
    log: Product,
    cubin: Product,
    ptx: Product,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The folders of a toolkit that may hold libraries, as NVIDIA's installers and conda lay them out.
fn library_folders(home: &Path) -> Vec<PathBuf> {
    let targets = entries(&home.join("targets")).into_iter().map(|target| target.join("lib"));
    let folders: &[&str] = if cfg!(windows) { &["bin", "bin/x64", "Library/bin"] } else { &["lib64", "lib"] };
    folders.iter().map(|folder| home.join(folder)).chain(targets).collect()
}

impl Nvrtc {
    /// Where a copy may be, in order of preference: bare names for the search path, then files in toolkits.
    pub fn candidates() -> Vec<PathBuf> {
        let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
        let usual = std::env::var_os("CUDA_HOME").is_none().then(|| "/usr/local/cuda".into());
        let folders = named.chain(usual).flat_map(|home| library_folders(Path::new(&home)));
        let files = folders.flat_map(|folder| FILE_NAMES.iter().map(move |name| folder.join(name)));
        FILE_NAMES.iter().map(PathBuf::from).chain(files.filter(|file| file.exists())).collect()
    }

    /// The copy at `path`, if there is one.
    pub fn open(path: &Path) -> Option<&'static Self> {
        static OPEN: Mutex<BTreeMap<PathBuf, &'static Nvrtc>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if !open.contains_key(path) {
            open.insert(path.to_owned(), Box::leak(Box::new(Self::load(path).ok()?)));
        }
        open.get(path).copied()
    }

    fn load(path: &Path) -> std::result::Result<Self, libloading::Error> {
        // NVRTC looks for its built-in headers by name, which finds them off the search path only if they are loaded.
        for file in entries(path.parent().unwrap_or(path)) {
            if file.file_name().is_some_and(|name| name.to_string_lossy().contains("nvrtc-builtins")) {
                // SAFETY: that library only holds data.
                std::mem::forget(unsafe { Library::new(&file) });
            }
        }
        // SAFETY: loading runs NVRTC's initialisers alone, and it is never closed. Each type is the signature in
        // `nvrtc.h`, and the list is as long as NVRTC said.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            let product = |name: &str| {
                let size = *library.get(format!("nvrtcGet{name}Size"))?;
                Ok(Product { size, bytes: *library.get(format!("nvrtcGet{name}"))? })
            };
            let mut version = (0, 0);
            let read_version: unsafe extern "C" fn(*mut i32, *mut i32) -> Status = *library.get("nvrtcVersion")?;
            read_version(&mut version.0, &mut version.1);
            let count_generations: unsafe extern "C" fn(*mut u32) -> Status =
                *library.get("nvrtcGetNumSupportedArchs")?;
            let list_generations: unsafe extern "C" fn(*mut u32) -> Status = *library.get("nvrtcGetSupportedArchs")?;
            let mut count = 0;
            count_generations(&mut count);
            let mut generations = vec![0; count as usize];
            list_generations(generations.as_mut_ptr());
            Ok(Self {
                version,
                generations,
                error_text: *library.get("nvrtcGetErrorString")?,
                create: *library.get("nvrtcCreateProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                log: product("ProgramLog")?,
                cubin: product("CUBIN")?,
                ptx: product("PTX")?,
            })
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        // SAFETY: NVRTC has a static string for every status.
        let text = || unsafe { CStr::from_ptr((self.error_text)(status)) }.to_string_lossy();
        let (major, minor) = self.version;
        ensure!(status == 0, Device, "NVRTC {major}.{minor} failed: {}", text());
        Ok(())
    }

    /// Machine code for an `sm_` architecture, or PTX for a `compute_` one, and what the compiler had to say.
    /// It takes megabytes of stack.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        architecture: &str,
        options: &[&str],
    ) -> Result<(Vec<u8>, String)> {
        fn terminated<'a>(texts: impl Iterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
            let owned: Vec<_> = texts.map(|text| CString::new(text).expect("sources hold no zero byte")).collect();
            let pointers = owned.iter().map(|text| text.as_ptr()).collect();
            (owned, pointers)
        }
        let target = format!("--gpu-architecture={architecture}");
        let (_source, source) = terminated([source].into_iter());
        let (_names, names) = terminated(headers.iter().map(|header| header.0));
        let (_texts, texts) = terminated(headers.iter().map(|header| header.1));
        let (_options, options) = terminated(options.iter().copied().chain([target.as_str()]));
        let mut handle = ptr::null_mut();
        let name = c"kernel.cu".as_ptr();
        let count = headers.len() as i32;
        // SAFETY: every string is terminated, and outlives the compilation.
        self.check(unsafe { (self.create)(&mut handle, source[0], name, count, texts.as_ptr(), names.as_ptr()) })?;
        let compilation = Compilation { nvrtc: self, handle };
        // SAFETY: as above.
        let status = unsafe { (self.compile)(handle, options.len() as i32, options.as_ptr()) };
        let log = compilation.read(&self.log)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        self.check(status).map_err(|error| error!(Device, "{error}: {log}"))?;
        let image = compilation.read(if architecture.starts_with("sm_") { &self.cubin } else { &self.ptx })?;
        Ok((image, log))
    }
}

/// What NVRTC calls a program.
struct Compilation<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
}

impl Compilation<'_> {
    fn read(&self, product: &Product) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the handle is alive, and the buffer is as long as NVRTC said.
        unsafe {
            self.nvrtc.check((product.size)(self.handle, &mut len))?;
            let mut bytes = vec![0; len];
            self.nvrtc.check((product.bytes)(self.handle, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

impl Drop for Compilation<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}
