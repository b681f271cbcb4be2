//! Loaded kernels, and sequences of their launches that are replayed as CUDA graphs.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::sys::{self, CUfunction_attribute as Attribute};
use super::{Gpu, Shared, Stream, check, fetch};
use crate::Result;

/// A kernel on one GPU. Its module stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Function(Shared<sys::CUfunction>);

impl Function {
    /// # Safety
    /// `image` is what NVRTC produced: the driver trusts it.
    pub unsafe fn load(gpu: &Gpu, image: &[u8], entry: &CStr) -> Result<Self> {
        let _entered = gpu.enter()?;
        let action = "load a kernel";
        // SAFETY: the caller vouches for the image, and every handle comes from the call before.
        unsafe {
            let module = fetch(action, |out| sys::cuModuleLoadData(out, image.as_ptr().cast()))?;
            let function = fetch(action, |out| sys::cuModuleGetFunction(out, module, entry.as_ptr()))?;
            let fixed = Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed: i32 = fetch(action, |out| sys::cuFuncGetAttribute(out, fixed, function))?;
            let most = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(sys::cuFuncSetAttribute(function, most, gpu.card.shared_bytes as i32 - fixed), action)?;
            Ok(Self(Shared(function)))
        }
    }
}

/// How a launch relates to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It starts a group, after all earlier groups.
    After,
    /// It joins the group, from which it needs nothing.
    Beside,
}

/// One launch, with its parameters as the kernel reads them.
pub struct KernelNode {
    pub function: Function,
    pub grid: [u32; 3],
    pub block: [u32; 2],
    /// The blocks along y that form a cluster.
    pub cluster: u32,
    pub shared_bytes: u32,
    pub params: Vec<u8>,
    pub order: Order,
    /// The address of two words for the times at which it begins and ends, or 0.
    pub times: u64,
}

impl KernelNode {
    fn describe<T>(&self, with: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let cue = [self.times, u64::from(self.order == Order::Beside)];
        let mut arguments: [*const c_void; 2] = [self.params.as_ptr().cast(), cue.as_ptr().cast()];
        with(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.0.0,
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.block[0],
            blockDimY: self.block[1],
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: arguments.as_mut_ptr().cast(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
    }
}

/// A graph of launches, ready to run.
///
/// Where kernels can overlap it is one chain, which is the cheapest graph to launch, and the kernels themselves wait
/// for what they need (see `Turn` in `common.cuh`). Elsewhere the members of a group are branches.
pub struct CudaGraph {
    gpu: &'static Gpu,
    graph: Shared<sys::CUgraph>,
    executable: Shared<sys::CUgraphExec>,
    nodes: Vec<Shared<sys::CUgraphNode>>,
}

impl CudaGraph {
    pub fn new(gpu: &'static Gpu, kernels: impl Iterator<Item = Result<KernelNode>>) -> Result<Self> {
        let _entered = gpu.enter()?;
        let action = "build a graph";
        // SAFETY: a plain creation.
        let graph = unsafe { fetch(action, |out| sys::cuGraphCreate(out, 0)) }?;
        let mut built = Self { gpu, graph: Shared(graph), executable: Shared(ptr::null_mut()), nodes: Vec::new() };
        let mut awaited = Vec::new();
        let mut group = Vec::new();
        for kernel in kernels {
            let kernel = kernel?;
            if kernel.order == Order::After {
                awaited = std::mem::take(&mut group);
            }
            let node = built.add(&kernel, if gpu.card.overlaps { &[] } else { &awaited })?;
            group.push(node);
        }
        // SAFETY: the graph is complete, and ours.
        built.executable.0 = unsafe { fetch(action, |out| sys::cuGraphInstantiateWithFlags(out, graph, 0)) }?;
        Ok(built)
    }

    fn add(&mut self, kernel: &KernelNode, awaited: &[sys::CUgraphNode]) -> Result<sys::CUgraphNode> {
        let action = "add a kernel to a graph";
        let graph = self.graph.0;
        let first = if awaited.is_empty() { ptr::null() } else { awaited.as_ptr() };
        // SAFETY: all nodes are of this graph, and the driver copies what the pointers refer to.
        unsafe {
            let node = kernel.describe(|params| {
                fetch(action, |out| sys::cuGraphAddKernelNode_v2(out, graph, first, awaited.len(), params))
            })?;
            if kernel.cluster > 1 {
                let mut value: sys::CUkernelNodeAttrValue = std::mem::zeroed();
                value.clusterDim.x = 1;
                value.clusterDim.y = kernel.cluster;
                value.clusterDim.z = 1;
                let attribute = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                check(sys::cuGraphKernelNodeSetAttribute(node, attribute, &value), action)?;
            }
            if let Some(previous) = self.nodes.last().filter(|_| self.gpu.card.overlaps) {
                let edge = sys::CUgraphEdgeData {
                    from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                    to_port: 0,
                    type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                    reserved: [0; 5],
                };
                check(sys::cuGraphAddDependencies_v2(graph, &previous.0, &node, &edge, 1), action)?;
            }
            self.nodes.push(Shared(node));
            Ok(node)
        }
    }

    /// Gives the launch with this index other parameters, from the next replay on.
    pub fn update(&mut self, index: usize, kernel: &KernelNode) -> Result<()> {
        let executable = self.executable.0;
        let node = self.nodes[index].0;
        // SAFETY: the node is of the graph that was instantiated, and the driver copies the parameters.
        let update =
            || kernel.describe(|params| unsafe { sys::cuGraphExecKernelNodeSetParams_v2(executable, node, params) });
        self.gpu.call("update a graph", update)
    }

    /// # Safety
    /// The memory that the parameters name is as the kernels expect it, and stays so until they have finished.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.gpu.call("launch a run", || unsafe { sys::cuGraphLaunch(self.executable.0, stream.handle.0) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if !self.executable.0.is_null() {
            // SAFETY: it is ours; the driver lets a launch in flight finish.
            self.gpu.release(|| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
        }
        // SAFETY: it is ours.
        self.gpu.release(|| unsafe { sys::cuGraphDestroy(self.graph.0) });
    }
}
