//! The launch that writes new tokens into a cache.

use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::Operand;

/// `inputs` are the cache, the new elements and the slack.
pub fn append(axis: usize, end: usize, inputs: &[Operand], out: &Operand) -> Result<Launch> {
    let shape = &out.layout.shape;
    let rows: usize = shape[..axis].iter().product();
    let place: usize = shape[axis + 1..].iter().product();
    let new_places = inputs[1].layout.shape[axis];
    let mut params = Params::default();
    params.pointer(out.address());
    for input in inputs {
        params.pointer(input.address());
    }
    params.longs([rows, shape[axis] * place, new_places * place, place, end - new_places]);
    Launch::flat(Kernel::new("append").define("ELEMENT_BYTES", out.element.size()), params, rows * new_places * place)
}
