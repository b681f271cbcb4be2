//! Float64 layers are rare, and take the definition's own steps.

use std::slice;

use super::cell_name;
use crate::backend::cpu::irregular::Dense;
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::graph::eval::recurrence::Stepper;
use crate::graph::{Recurrence, RecurrenceInputs, RecurrenceSizes};

pub struct Float64 {
    pub recurrence: Recurrence,
    pub sizes: RecurrenceSizes,
    pub inputs: RecurrenceInputs<Dense>,
}

impl Kernel for Float64 {
    fn name(&self) -> String {
        format!("recurrence {} float64", cell_name(&self.recurrence.cell))
    }

    fn shared_bytes(&self) -> usize {
        Stepper::SCRATCH_VECTORS * self.sizes.hidden * size_of::<f64>()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let Self { recurrence, sizes, inputs } = self;
        // SAFETY: the lengths are int64, and all else is float64 of these sizes.
        unsafe {
            let floats = |input: &Dense| input.elements::<f64>(context);
            let stepper = Stepper {
                recurrence,
                sizes: *sizes,
                inputs: RecurrenceInputs {
                    gate_inputs: floats(&inputs.gate_inputs),
                    weights: floats(&inputs.weights),
                    state: floats(&inputs.state),
                    memory: inputs.memory.as_ref().map(floats),
                    state_bias: inputs.state_bias.as_ref().map(floats),
                    peepholes: inputs.peepholes.as_ref().map(floats),
                    projection: inputs.projection.as_ref().map(floats),
                    lengths: None,
                },
                lengths: inputs.lengths.as_ref().map(|lengths| lengths.elements(context)),
            };
            let len = sizes.memory_offset() + stepper.inputs.memory.map_or(0, <[f64]>::len);
            let result = slice::from_raw_parts_mut(context.output(), len);
            let scratch = slice::from_raw_parts_mut(context.shared(), Stepper::SCRATCH_VECTORS * sizes.hidden);
            stepper.start(result);
            for step in 0..sizes.steps {
                if context.is_cancelled() {
                    return;
                }
                stepper.step(step, result, scratch);
            }
        }
    }
}
