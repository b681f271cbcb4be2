//! The driver's functions, from a library that is known to be the real driver.
//!
//! `cudarc` gives the types. Its own loader would try `libcuda.so` first, which may be the toolkit's stub.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

pub use cudarc::driver::sys::{
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CU_MEMHOSTALLOC_DEVICEMAP, CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY2D,
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUgraph, CUgraphDependencyType,
    CUgraphEdgeData, CUgraphExec, CUgraphNode, CUkernelNodeAttrValue, CUlaunchAttributeID, CUmemorytype, CUmodule,
    CUpointer_attribute, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode, CUtensorMap, CUtensorMapDataType,
    CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use libloading::Library;

use crate::Result;

/// Where drivers are installed, for when a stub hides the one on the search path.
const DRIVER_FOLDERS: [&str; 5] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
];

static DRIVER: OnceLock<Library> = OnceLock::new();

fn candidates() -> Vec<PathBuf> {
    if cfg!(windows) {
        return vec!["nvcuda.dll".into()];
    }
    let installed = DRIVER_FOLDERS.iter().map(|folder| PathBuf::from(folder).join("libcuda.so.1"));
    ["libcuda.so.1".into()].into_iter().chain(installed).chain(["libcuda.so".into()]).collect()
}

fn is_stub(library: &Library) -> bool {
    // SAFETY: that is the function's signature, and it may be called before `cuInit`.
    unsafe {
        let version = library.get::<unsafe extern "C" fn(*mut i32) -> CUresult>("cuDriverGetVersion");
        !version.is_ok_and(|version| version(&mut 0) != CUresult::CUDA_ERROR_STUB_LIBRARY)
    }
}

/// Loads the driver. Until then every function below fails with `CUDA_ERROR_NOT_FOUND`.
pub fn load() -> Result<()> {
    let mut found = "is not installed";
    for path in candidates() {
        // SAFETY: loading runs the driver's initialisers alone.
        let Ok(library) = (unsafe { Library::new(&path) }) else { continue };
        if !is_stub(&library) {
            DRIVER.get_or_init(|| library);
            return Ok(());
        }
        found = "is not installed; the one on the library search path is the toolkit's stub";
    }
    bail!(Device, "no GPU is available: the CUDA driver (libcuda) {found}")
}

/// The address of a function, or 0 if the driver lacks it.
fn address_of(name: &str) -> usize {
    // SAFETY: the symbol is only read as an address.
    let symbol = DRIVER.get().and_then(|driver| unsafe { driver.get::<*const c_void>(name) }.ok());
    symbol.map_or(0, |symbol| symbol.expose_provenance())
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?);)*) => {$(
        /// # Safety
        /// As the CUDA driver API says of the function of this name.
        pub unsafe fn $name($($argument: $kind),*) -> CUresult {
            type Signature = unsafe extern "C" fn($($kind),*) -> CUresult;
            static ADDRESS: OnceLock<usize> = OnceLock::new();
            let address = std::ptr::with_exposed_provenance(*ADDRESS.get_or_init(|| address_of(stringify!($name))));
            // SAFETY: the address is null or that of a function with this signature, in a library that is never
            // closed. The caller vouches for the arguments.
            unsafe {
                match std::mem::transmute::<*const c_void, Option<Signature>>(address) {
                    Some(function) => function($($argument),*),
                    None => CUresult::CUDA_ERROR_NOT_FOUND,
                }
            }
        }
    )*};
}

functions! {
    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: *mut i32);
    fn cuGetErrorString(error: CUresult, text: *mut *const c_char);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);

    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetName(name: *mut c_char, len: i32, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemFree_v2(address: u64);
    fn cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: u32);
    fn cuMemFreeHost(start: *mut c_void);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);
    fn cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: CUstream);
    fn cuPointerGetAttributes(count: u32, attributes: *mut CUpointer_attribute, values: *mut *mut c_void, address: u64);

    fn cuStreamCreate(stream: *mut CUstream, flags: u32);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    fn cuEventCreate(event: *mut CUevent, flags: u32);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventElapsedTime(millis: *mut f32, start: CUevent, end: CUevent);

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncGetAttribute(value: *mut i32, attribute: CUfunction_attribute, function: CUfunction);
    fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: i32);

    fn cuGraphCreate(graph: *mut CUgraph, flags: u32);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphAddKernelNode_v2(
        node: *mut CUgraphNode, graph: CUgraph, awaited: *const CUgraphNode, count: usize,
        params: *const CUDA_KERNEL_NODE_PARAMS,
    );
    fn cuGraphAddDependencies_v2(
        graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData, count: usize,
    );
    fn cuGraphKernelNodeSetAttribute(
        node: CUgraphNode, attribute: CUlaunchAttributeID, value: *const CUkernelNodeAttrValue,
    );
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphExecDestroy(executable: CUgraphExec);
    fn cuGraphExecKernelNodeSetParams_v2(
        executable: CUgraphExec, node: CUgraphNode, params: *const CUDA_KERNEL_NODE_PARAMS,
    );
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);

    fn cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, data_type: CUtensorMapDataType, rank: u32, start: *mut c_void, sizes: *const u64,
        strides: *const u64, tile: *const u32, steps: *const u32, interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle, promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill,
    );
    fn cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, data_type: CUtensorMapDataType, rank: u32, start: *mut c_void, sizes: *const u64,
        strides: *const u64, first_corner: *const i32, last_corner: *const i32, channels: u32, pixels: u32,
        steps: *const u32, interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
        promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill,
    );
}
