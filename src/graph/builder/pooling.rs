//! Pooling over any number of axes, lowered to the 2-d primitive. Shapes are `[batch, channels, spatial..]`.

use super::quantized::HAS_KERNELS;
use super::{PadMode, Value};
use crate::Result;
use crate::graph::quantized::is_bytes;
use crate::graph::{Op, Pool, PoolKind, ReduceOp, Window, element_count};

/// Whether each of `count` windows is sure to reach into an axis of `size` elements.
fn always_has_taps(window: &Window, count: usize, size: usize) -> bool {
    window.dilation == 1 && [0, count - 1].into_iter().all(|output| window.counted_taps(output, size, false) > 0)
}

impl Value {
    /// Pools `counts` windows along each spatial axis; the last may reach past the padding, where no tap counts.
    pub fn pool(&self, kind: PoolKind, windows: &[Window], counts: &[usize]) -> Result<Value> {
        let sizes = self.spatial_sizes(windows)?;
        let batch = self.shape()[0];
        let channels = self.shape()[1];
        let shape = [&[batch, channels], counts].concat();
        let near = |((window, &count), &size): ((&Window, &usize), &usize)| {
            count <= (size + window.pad_before + window.pad_after) / window.stride + 2
        };
        let fits = counts.len() == sizes.len() && windows.iter().zip(counts).zip(sizes).all(near);
        ensure!(fits, InvalidModel, "{counts:?} windows do not fit {self:?}");
        if self.is_empty() || element_count(&shape)? == 0 {
            return self.builder.full(self.dtype, &shape, 0);
        }
        let takes_codes = HAS_KERNELS && kind == PoolKind::Max;
        if takes_codes
            && windows
                .iter()
                .zip(counts)
                .zip(sizes)
                .all(|((window, &count), &size)| always_has_taps(window, count, size))
            && let Some(x) = self.dequantized()?.filter(|x| x.affine.is_some_and(|affine| affine.scale > 0.0))
        {
            return x.codes.pool(kind, windows, counts)?.dequantize(&x.scale, &x.zero_point)?.convert(self.dtype);
        }
        let has_primitive = self.is_f32() || takes_codes && is_bytes(self.dtype);
        let result = match *windows {
            _ if counts == sizes && windows.iter().all(|&window| window == Window::POINT) => self.clone(),
            _ if !has_primitive => self.pool_by_reduction(kind, windows, counts)?,
            [width] => self.unsqueeze(2)?.pool(kind, &[Window::POINT, width], &[1, counts[0]])?,
            [height, width] => {
                let op = Op::Pool(Pool { window: [height, width], kind });
                let images = self.move_axis(1, 3)?.dense()?;
                let stored = [batch, counts[0], counts[1], channels];
                self.builder.compute(op, &[&images], self.dtype, &stored)?.move_axis(3, 1)?
            }
            // Every kind is separable: first within each frame, then across the frames.
            _ => {
                let frames = self.swap_axes(1, 2)?.merge_axes(0..2)?.pool(kind, &windows[1..], &counts[1..])?;
                let pixels = counts[1..].iter().product();
                let frames = frames.reshape(&[batch, sizes[0], channels, pixels])?.swap_axes(1, 2)?;
                frames.pool(kind, &[windows[0], Window::POINT], &[counts[0], pixels])?
            }
        };
        result.reshape(&shape)
    }

    fn pool_by_reduction(&self, kind: PoolKind, windows: &[Window], counts: &[usize]) -> Result<Value> {
        let rank = windows.len();
        let (op, fill) =
            if kind == PoolKind::Max { (ReduceOp::Max, self.dtype.range().0) } else { (ReduceOp::Sum, 0.0) };
        let extended = windows.iter().map(|w| Window { pad_after: w.pad_after + w.span() + 2 * w.stride, ..*w });
        let mut taps = self.to_wide()?.unfold(&extended.collect::<Vec<_>>(), PadMode::Constant(fill.into()))?;
        for (axis, &count) in counts.iter().enumerate() {
            taps = taps.slice(2 + rank + axis, 0..count)?;
        }
        let mut result = taps.reduce(op, &(2..2 + rank).collect::<Vec<_>>(), false)?;
        if let PoolKind::Average { count_padding } = kind {
            let mut divisor = self.builder.full(result.dtype, &[], 1)?;
            for (axis, (window, &count)) in (2..).zip(windows.iter().zip(counts)) {
                let taps = |output| window.counted_taps(output, self.shape()[axis], count_padding) as i64;
                divisor = divisor.mul(self.builder.tabulate(result.dtype, &[count], taps)?.along(axis, rank + 2)?)?;
            }
            result = result.div(divisor.max(1)?)?;
        }
        result.convert(self.dtype)
    }
}
