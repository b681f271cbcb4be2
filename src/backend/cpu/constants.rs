//! Computes constants at creation, for every device.

use super::kernel::{Context, Kernel, Target};
use super::map::{InputBuffer, MapKernel};
use super::simd::Simd;
use super::threads::Team;
use crate::Result;
use crate::graph::{Bytes, Node, Op, Tensor, eval};

/// Below this many iterations, preparing a kernel takes longer than the plain evaluation.
const WORTH_A_KERNEL: usize = 24;

/// An [`Evaluator`](eval::Evaluator) that is quick at maps, which is what converts and rearranges weights.
pub fn evaluate_constant(node: &Node, buffers: &[Tensor]) -> Result<Tensor> {
    if !matches!(node.op, Op::Map(_)) || node.loop_shape().iter().product::<usize>() < WORTH_A_KERNEL {
        return eval::evaluate(node, buffers);
    }
    let target = Target { simd: Simd::best(None), threads: 1 };
    let inputs = buffers.iter().map(|buffer| InputBuffer { dtype: buffer.dtype(), len: buffer.len() });
    let kernel = MapKernel::new(node, inputs.collect(), target)?;
    let addresses: Vec<*const u8> = buffers.iter().map(|buffer| buffer.bytes().as_ptr()).collect();
    let mut scratch = Bytes::zeroed(kernel.scratch_bytes())?;
    let team = Team::new(1)?;
    Tensor::build(node.dtype, &node.shape, |output| {
        let output = output.as_mut_ptr();
        let scratch_bytes = scratch.len();
        let scratch = scratch.as_mut_ptr();
        let shared = std::ptr::null_mut();
        let flushes_denormals = false;
        let context = Context {
            inputs: &addresses,
            output,
            shared,
            scratch,
            scratch_bytes,
            flushes_denormals,
            target,
            team: &team,
            observer: None,
        };
        // SAFETY: the buffers are the node's, and the one thread has the scratch space that the kernel asked for.
        unsafe { kernel.run(&context) };
        Ok(())
    })
}
