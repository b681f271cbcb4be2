//! Layers that both formats have, composed from the other operations.

use super::{PadMode, Value};
use crate::Result;
use crate::graph::{DType, ScatterOp, UnaryOp, Window, element_count};

/// Where a deformable convolution reads.
pub struct Deformation<'a> {
    /// The runs of channels that have offsets of their own.
    pub groups: usize,
    /// `[batch, groups * taps * 2, out height, out width]`: down, then across.
    pub offsets: &'a Value,
    /// `[batch, groups * taps, out height, out width]`.
    pub mask: Option<&'a Value>,
    /// Whether samples fade to zero over the pixel beyond the edge. Otherwise the last row and column are repeated,
    /// and all outside the image is zero.
    pub fades: bool,
}

impl Value {
    pub fn elu(&self, alpha: f64) -> Result<Value> {
        self.replace_where(&self.less(0.0)?, self.unary(UnaryOp::Expm1)?.mul(alpha)?)
    }

    pub fn softsign(&self) -> Result<Value> {
        self.div(self.abs()?.add(1.0)?)
    }

    pub fn mish(&self) -> Result<Value> {
        self.mul(self.softplus()?.tanh()?)
    }

    /// Spreads the channels of images over square blocks of pixels. The places in a block vary slowest among the
    /// channels or, if `channels_first`, fastest.
    pub fn depth_to_space(&self, side: usize, channels_first: bool) -> Result<Value> {
        let [_, depth, _, _] = self.dims()?;
        let channels = blocks_in(blocks_in(depth, side)?, side)?;
        let spread = if channels_first {
            self.reshape_axes(1..2, &[channels, side, side])?.permute(&[0, 1, 4, 2, 5, 3])?
        } else {
            self.reshape_axes(1..2, &[side, side, channels])?.permute(&[0, 3, 4, 1, 5, 2])?
        };
        let [batch, _, height, _, width, _] = spread.dims()?;
        spread.reshape(&[batch, channels, height * side, width * side])
    }

    /// Undoes [`Self::depth_to_space`].
    pub fn space_to_depth(&self, side: usize, channels_first: bool) -> Result<Value> {
        let [_, _, height, width] = self.dims()?;
        let blocks = self.reshape_axes(2..4, &[blocks_in(height, side)?, side, blocks_in(width, side)?, side])?;
        blocks.permute(if channels_first { &[0, 1, 3, 5, 2, 4] } else { &[0, 3, 5, 1, 2, 4] })?.merge_axes(1..4)
    }

    /// Reverses the first elements along an axis: as many as the int64 `lengths`, which broadcast against this value.
    pub fn reverse_prefixes(&self, axis: usize, lengths: &Value) -> Result<Value> {
        let steps = self.builder.iota(DType::I64, self.size(axis)?, axis, self.rank())?;
        self.gather(&[(axis, &lengths.sub(1)?.sub(&steps)?.keep_where(&steps.less(lengths)?, &steps)?)])
    }

    /// Adds each element of `[batch, channels * taps, windows]` to the pixel that [`Self::unfold`] takes it from, in
    /// images of these sizes.
    pub fn fold(&self, windows: &[Window], sizes: &[usize]) -> Result<Value> {
        let [batch, rows, _] = self.dims()?;
        let pixels = element_count(sizes)?;
        let numbered = self.builder.iota(DType::I64, pixels, 0, 1)?.reshape(&[&[1, 1], sizes].concat())?;
        let sources = numbered.unfold(windows, PadMode::Constant((-1).into()))?.flatten()?;
        let channels = blocks_in(rows, windows.iter().map(|window| window.size).product())?;
        let updates = self.reshape(&[batch, channels, sources.len()])?;
        let zeros = self.builder.full(self.dtype, &[batch, channels, pixels], 0)?;
        zeros.scatter(&[(2, &sources.along(2, 3)?)], &updates, ScatterOp::Add)?.reshape_axes(2..3, sizes)
    }

    /// A 2-d convolution that samples every tap of every window at its shifted position.
    pub fn deformable_conv(
        &self,
        weights: &Value,
        windows: &[Window],
        groups: usize,
        deformation: &Deformation<'_>,
    ) -> Result<Value> {
        let [batch, channels, height, width] = self.dims()?;
        let counts = self.window_counts(windows)?;
        let points = element_count(&counts)?;
        let taps = element_count(&[windows[0].size, windows[1].size])?;
        // Fields become `[batch, groups, components, points, taps]`.
        let field = |field: &Value, what: &str, components: usize| {
            let expected = [batch, element_count(&[deformation.groups, taps, components])?, counts[0], counts[1]];
            ensure!(field.shape() == expected, InvalidModel, "expected {what} of shape {expected:?}, found {field:?}");
            field.reshape(&[batch, deformation.groups, taps, components, points])?.move_axis(2, 4)
        };
        let offsets = field(deformation.offsets, "offsets", 2)?;
        let coordinate = |side: usize| {
            let part = |index: usize, columns: usize| if side == 0 { index / columns } else { index % columns };
            let source =
                |i: usize| windows[side].source(part(i / taps, counts[1]), part(i % taps, windows[1].size)) as i64;
            offsets.slice(2, side..side + 1)?.add(self.builder.tabulate(self.dtype, &[points, taps], source)?)
        };
        let rows = coordinate(0)?;
        let columns = coordinate(1)?;
        let grouped = self.reshape_axes(1..2, &[deformation.groups, blocks_in(channels, deformation.groups)?])?;
        let mut samples = if deformation.fades {
            grouped.sample_linear(&[(3, &rows), (4, &columns)])?
        } else {
            let inside = |at: &Value, size: usize| at.greater_equal(0.0)?.and(&at.less(size as f64)?);
            let clamped = [(3, &rows.min(height as f64 - 1.0)?), (4, &columns.min(width as f64 - 1.0)?)];
            grouped.sample_linear(&clamped)?.keep_where(&inside(&rows, height)?.and(&inside(&columns, width)?)?, 0.0)?
        };
        if let Some(mask) = deformation.mask {
            samples = samples.mul(field(mask, "a mask", 1)?)?;
        }
        let across_taps = [Window::POINT, Window { size: taps, ..Window::POINT }];
        let weights = weights.reshape_axes(2..4, &[1, taps])?;
        samples.merge_axes(1..3)?.conv(&weights, &across_taps, groups)?.reshape_axes(2..4, &counts)
    }
}

fn blocks_in(size: usize, block: usize) -> Result<usize> {
    ensure!(block > 0 && size.is_multiple_of(block), InvalidModel, "a size of {size} does not divide by {block}");
    Ok(size / block)
}
