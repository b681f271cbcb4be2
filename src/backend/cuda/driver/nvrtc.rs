//! The run-time compiler. It needs no GPU and no driver.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcResult};

use crate::Result;

/// Loads NVRTC, and returns its major and minor version.
pub fn version() -> Result<(i32, i32)> {
    static VERSION: OnceLock<(i32, i32)> = OnceLock::new();
    if let Some(version) = VERSION.get() {
        return Ok(*version);
    }
    // SAFETY: loading runs NVRTC's initialisers alone.
    let present = unsafe { sys::is_culib_present() || load_from_toolkit() && sys::is_culib_present() };
    ensure!(
        present,
        Device,
        "the GPU needs NVRTC 12 or 13, and no libnvrtc is on the library search path or in $CUDA_HOME"
    );
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library is present.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
    ensure!(major >= 12, Device, "the GPU needs NVRTC 12 or 13, not {major}.{minor}");
    Ok(*VERSION.get_or_init(|| (major, minor)))
}

/// Loads NVRTC from a toolkit that is not on the search path; it can then be found by name. False if there is none.
#[cfg(unix)]
fn load_from_toolkit() -> bool {
    use std::os::unix::ffi::OsStrExt;
    let home = std::path::PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let files = std::fs::read_dir(home.join("lib64")).into_iter().flatten().flatten();
    let parts = files.filter(|file| {
        [&b"libnvrtc.so."[..], b"libnvrtc-builtins.so."]
            .iter()
            .any(|start| file.file_name().as_bytes().starts_with(start))
    });
    let paths = parts.filter_map(|file| CString::new(file.path().as_os_str().as_bytes()).ok());
    // SAFETY: loading runs NVRTC's initialisers alone, and the libraries are never closed.
    paths.filter(|path| !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) }.is_null()).count() > 0
}

#[cfg(not(unix))]
fn load_from_toolkit() -> bool {
    false
}

fn check(status: nvrtcResult) -> Result<()> {
    // SAFETY: NVRTC has a static string for every status.
    let text = || unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(status)) }.to_string_lossy();
    ensure!(status == nvrtcResult::NVRTC_SUCCESS, Device, "NVRTC failed: {}", text());
    Ok(())
}

/// The generations of GPU that it has machine code for.
pub fn generations() -> Result<Vec<u32>> {
    version()?;
    let mut count = 0;
    // SAFETY: the list is as long as NVRTC said.
    unsafe {
        check(sys::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut generations = vec![0u32; count as usize];
        check(sys::nvrtcGetSupportedArchs(generations.as_mut_ptr().cast()))?;
        Ok(generations)
    }
}

type Size = unsafe fn(sys::nvrtcProgram, *mut usize) -> nvrtcResult;
type Content = unsafe fn(sys::nvrtcProgram, *mut c_char) -> nvrtcResult;

struct Compilation(sys::nvrtcProgram);

impl Compilation {
    fn product(&self, size: Size, content: Content) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive, and the buffer is as long as NVRTC said.
        unsafe {
            check(size(self.0, &mut len))?;
            let mut bytes = vec![0u8; len];
            check(content(self.0, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// Machine code for an `sm_` architecture, or PTX for a `compute_` one, and what the compiler had to say.
/// It takes megabytes of stack.
pub fn compile(
    source: &str,
    headers: &[(&str, &str)],
    architecture: &str,
    options: &[&str],
) -> Result<(Vec<u8>, String)> {
    version()?;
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
    let mut program = ptr::null_mut();
    let name = c"kernel.cu".as_ptr();
    let count = headers.len() as i32;
    // SAFETY: every string is terminated, and outlives the program.
    check(unsafe { sys::nvrtcCreateProgram(&mut program, source[0], name, count, texts.as_ptr(), names.as_ptr()) })?;
    let program = Compilation(program);
    // SAFETY: as above.
    let status = unsafe { sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr()) };
    let log = program.product(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
    check(status).map_err(|error| error!(Device, "{error}: {log}"))?;
    let image = if architecture.starts_with("sm_") {
        program.product(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
    } else {
        program.product(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)
    };
    Ok((image?, log))
}
