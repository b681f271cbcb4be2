//! A permutation of rows that a kernel applies as it writes them, as `row_order.cuh` takes it.

use super::kernel::Kernel;
use super::launch::Params;

const STAGES: usize = 3;
const AXES: usize = 4;

/// Coordinate `c` of this axis goes to `(c + shift) % size * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub size: usize,
    pub shift: usize,
    pub stride: usize,
}

/// Permutations in turn. Each lists the axes of the rows that it takes, from the last.
#[derive(Clone, Debug, Default)]
pub struct RowOrder(Vec<Vec<Axis>>);

impl RowOrder {
    pub fn is_identity(&self) -> bool {
        self.0.is_empty()
    }

    /// With one more permutation, if there is room for it.
    pub fn then(&self, mut axes: Vec<Axis>) -> Option<Self> {
        axes.retain(|axis| axis.size > 1);
        let mut order = self.clone();
        let fits = axes.len() <= AXES;
        if axes.len() > 1 || axes.iter().any(|axis| axis.shift > 0) {
            order.0.push(axes);
        }
        (fits && order.0.len() <= STAGES).then_some(order)
    }

    /// Adds the macro to a kernel, and the `RowOrder` to its parameters.
    pub fn describe(&self, kernel: Kernel, params: &mut Params) -> Kernel {
        if self.is_identity() {
            params.value(0u32);
            return kernel.define("REORDERED", false);
        }
        let rows = self.0[0].iter().map(|axis| axis.size).product();
        let unchanged = vec![Axis { size: rows, shift: 0, stride: 1 }];
        for stage in (0..STAGES).map(|index| self.0.get(index).unwrap_or(&unchanged)) {
            for index in 0..AXES {
                let axis = stage.get(index).unwrap_or(&Axis { size: 1, shift: 0, stride: 0 });
                params.divisors([axis.size]).ints([axis.shift, axis.stride]);
            }
        }
        kernel.define("REORDERED", true)
    }
}
