//! Convolutions of any number of axes, lowered to the 2-d primitive. Shapes are `[batch, channels, spatial..]`.

use super::{PadMode, Value};
use crate::Result;
use crate::graph::{Conv, DType, Epilogue, Op, Window, element_count};

impl Value {
    /// The sizes of the spatial axes, one for each window.
    pub(super) fn spatial_sizes(&self, windows: &[Window]) -> Result<&[usize]> {
        let count = windows.len();
        ensure!(count > 0 && self.rank() == count + 2, InvalidModel, "a {count}-d window does not fit {self:?}");
        for window in windows {
            window.validate()?;
        }
        Ok(&self.shape()[2..])
    }

    /// The number of windows that fit along each spatial axis.
    pub fn window_counts(&self, windows: &[Window]) -> Result<Vec<usize>> {
        self.spatial_sizes(windows)?.iter().zip(windows).map(|(&size, window)| window.count(size)).collect()
    }

    /// Every window's taps, as `[batch, channels, taps.., windows..]`.
    pub fn unfold(&self, windows: &[Window], padding: PadMode) -> Result<Value> {
        let counts = self.window_counts(windows)?;
        let mut widths = vec![(0, 0); 2];
        widths.extend(windows.iter().map(|window| (window.pad_before as i64, window.pad_after as i64)));
        let padded = self.pad(&widths, padding)?;
        let mut layout = padded.layout().clone();
        for (axis, (window, count)) in (2..).zip(windows.iter().zip(counts)) {
            let stride = layout.strides[axis];
            layout.shape[axis] = window.size;
            layout.strides[axis] = if window.size > 1 { stride * window.dilation as isize } else { 0 };
            layout.shape.push(count);
            layout.strides.push(if count > 1 { stride * window.stride as isize } else { 0 });
        }
        element_count(&layout.shape)?;
        Ok(padded.viewed(layout))
    }

    /// Convolves with weights `[filters, channels / groups, kernel..]`.
    pub fn conv(&self, weights: &Value, windows: &[Window], groups: usize) -> Result<Value> {
        self.expect_dtype_of(weights)?;
        let counts = self.window_counts(windows)?;
        let batch = self.shape()[0];
        let channels = self.shape()[1];
        let filters = weights.size(0)?;
        let divisible = groups > 0 && channels.is_multiple_of(groups) && filters.is_multiple_of(groups);
        ensure!(divisible, InvalidModel, "{channels} channels and {filters} filters do not form {groups} groups");
        let expected = with_kernel([filters, channels / groups], windows);
        ensure!(weights.shape() == expected, InvalidModel, "weights are {:?}, expected {expected:?}", weights.shape());
        let shape = [&[batch, filters], &counts[..]].concat();
        if self.is_empty() || shape.contains(&0) {
            return self.builder.full(self.dtype, &shape, 0);
        }
        if let Some((unpadded, windows)) = self.padding_in_windows(windows) {
            return unpadded.conv(weights, &windows, groups);
        }
        let result = match *windows {
            _ if !(self.is_f32() && weights.is_constant()) => self.conv_by_im2col(weights, windows, groups)?,
            [width] => self.unsqueeze(2)?.conv(&weights.unsqueeze(2)?, &[Window::POINT, width], groups)?,
            [height, width] => {
                let conv = Conv { window: [height, width], groups, epilogue: Epilogue::default() };
                let images = self.move_axis(1, 3)?.dense()?;
                let weights = weights.widened()?.move_axis(1, 3)?;
                let stored = [batch, counts[0], counts[1], filters];
                images.convolve(&weights, conv, &stored)?.move_axis(3, 1)?
            }
            [depth, ref rest @ ..] if rest.iter().all(|&window| window == Window::POINT) => {
                let flat = |value: &Value| value.merge_axes(3..value.rank());
                flat(self)?.conv(&flat(weights)?, &[depth, Window::POINT], groups)?
            }
            _ => self.conv_by_frames(weights, windows, groups)?,
        };
        result.reshape(&shape)
    }

    /// Adds a number to each channel. This value has just been computed, and nothing else is to read it.
    pub fn into_biased(self, bias: &Value) -> Result<Value> {
        self.expect_dtype_of(bias)?;
        ensure!(bias.len() == self.size(1)?, InvalidModel, "the bias {bias:?} does not fit the result {self:?}");
        if self.store_in_epilogue(bias) { Ok(self) } else { self.add(bias.along(1, self.rank())?) }
    }

    /// Whether this value is a convolution's, and that could take the bias as it is stored.
    fn store_in_epilogue(&self, bias: &Value) -> bool {
        let graph = &mut self.builder.0.borrow_mut().graph;
        let filters = bias.len();
        let stored = graph[bias.view.node].constant().filter(|_| graph.is_whole(&bias.view));
        let Some(tensor) = stored.filter(|tensor| tensor.dtype() == DType::F32 && tensor.shape() == [filters]).cloned()
        else {
            return false;
        };
        let mut steps = self.layout().axes().enumerate().filter(|&(_, (size, _))| size > 1);
        let keeps_channels = self.layout().offset == 0
            && steps.all(|(axis, (_, stride))| if axis == 1 { stride == 1 } else { stride % filters as isize == 0 });
        let is_last = self.view.node + 1 == graph.nodes.len();
        let node = &mut graph[self.view.node];
        match &mut node.op {
            Op::Conv(conv) if is_last && keeps_channels && node.shape[3] == filters && conv.epilogue.bias.is_none() => {
                conv.epilogue.bias = Some(tensor);
                true
            }
            _ => false,
        }
    }

    /// If this value is another with zeros around its spatial axes: that one, and windows that add the zeros.
    fn padding_in_windows(&self, windows: &[Window]) -> Option<(Value, Vec<Window>)> {
        let mut view = &self.view;
        let mut windows = windows.to_vec();
        let state = self.builder.0.borrow();
        while let Some((source, widths)) = state.zero_pads.get(view)
            && widths[..2] == [(0, 0); 2]
            && widths.iter().all(|&(before, after)| before.min(after) >= 0)
        {
            for (window, &(before, after)) in windows.iter_mut().zip(&widths[2..]) {
                window.pad_before += before as usize;
                window.pad_after += after as usize;
            }
            view = source;
        }
        (*view != self.view).then(|| (Value::new(&self.builder, view.clone(), self.dtype), windows))
    }

    fn conv_by_im2col(&self, weights: &Value, windows: &[Window], groups: usize) -> Result<Value> {
        let batch = self.shape()[0];
        let filters = weights.shape()[0];
        let depth = weights.len() / filters;
        let columns = self.unfold(windows, PadMode::ZEROS)?;
        let columns = columns.reshape(&[batch, groups, depth, columns.len() / (batch * groups * depth)])?;
        weights.reshape(&[groups, filters / groups, depth])?.matmul(&columns)
    }

    /// Drops the first spatial axis: its windows join the batch, and its taps the channels.
    fn conv_by_frames(&self, weights: &Value, windows: &[Window], groups: usize) -> Result<Value> {
        let batch = self.shape()[0];
        let channels = self.shape()[1];
        let rest = &self.shape()[3..];
        let frames = self.merge_axes(3..self.rank())?.unfold(&[windows[0], Window::POINT], PadMode::ZEROS)?;
        let [_, _, taps, _, count, pixels] = frames.dims()?;
        let frames = frames.reshape(&[batch, groups, channels / groups, taps, count, pixels])?;
        let frames = frames.permute(&[0, 4, 5, 1, 3, 2])?.dense()?;
        let frames = frames.reshape(&[&[batch * count], rest, &[channels * taps]].concat())?;
        let weights = weights.swap_axes(1, 2)?.merge_axes(1..3)?;
        let result = frames.move_axis(frames.rank() - 1, 1)?.conv(&weights, &windows[1..], groups)?;
        result.reshape_axes(0..1, &[batch, count])?.swap_axes(1, 2)
    }

    /// The transpose of a convolution, with weights `[channels, filters / groups, kernel..]`: along each axis, input
    /// `i` and tap `t` add to output `i * stride + t * dilation - pad_before`, of `sizes` outputs.
    ///
    /// It runs as one convolution with a filter for each phase of the stride, whose results are then interleaved.
    pub fn conv_transpose(&self, weights: &Value, windows: &[Window], groups: usize, sizes: &[usize]) -> Result<Value> {
        let inputs = self.spatial_sizes(windows)?;
        let channels = self.shape()[1];
        let per_group = weights.size(1)?;
        let rank = windows.len();
        ensure!(groups > 0 && channels.is_multiple_of(groups), InvalidModel, "{self:?} does not form {groups} groups");
        let expected = with_kernel([channels, per_group], windows);
        ensure!(weights.shape() == expected, InvalidModel, "weights are {:?}, expected {expected:?}", weights.shape());
        ensure!(sizes.len() == rank, InvalidModel, "output sizes {sizes:?} do not fit a {rank}-d window");
        let shape = [&[self.shape()[0], per_group.saturating_mul(groups)], sizes].concat();
        if self.is_empty() || element_count(&shape)? == 0 {
            return self.builder.full(self.dtype, &shape, 0);
        }
        let mut kernel = weights.clone();
        let mut phased = Vec::new();
        let mut starts = Vec::new();
        for axis in (0..rank).rev() {
            let (split, window, start) = split_phases(&kernel, axis + 2, windows[axis], inputs[axis], sizes[axis])?;
            kernel = split;
            phased.insert(0, window);
            starts.insert(0, start);
        }
        // [groups, channels, filters, (taps, phases)..] becomes [groups, phases.., filters, channels, taps..].
        let taps = (0..rank).map(|axis| 3 + 2 * axis);
        let phases = (0..rank).map(|axis| 4 + 2 * axis);
        let order: Vec<usize> = [0].into_iter().chain(phases).chain([2, 1]).chain(taps).collect();
        let kernel = kernel.reshape_axes(0..1, &[groups, channels / groups])?.permute(&order)?;
        let filters = &kernel.shape()[..rank + 2];
        let result = self.conv(&kernel.merge_axes(0..rank + 2)?, &phased, groups)?.reshape_axes(1..2, filters)?;
        // [batch, groups, phases.., filters, windows..] becomes [batch, groups, filters, (windows, phases)..].
        let pairs = (0..rank).flat_map(|axis| [rank + 3 + axis, 2 + axis]);
        let result = result.permute(&[0, 1, rank + 2].into_iter().chain(pairs).collect::<Vec<_>>())?;
        let merged = result.shape()[1..].chunks(2).map(|pair| pair[0] * pair[1]);
        let result = result.reshape_axes(1..result.rank(), &merged.collect::<Vec<_>>())?;
        (0..rank).try_fold(result, |result, axis| result.slice_by(axis + 2, starts[axis], sizes[axis], 1))
    }
}

fn with_kernel(leading: [usize; 2], windows: &[Window]) -> Vec<usize> {
    leading.into_iter().chain(windows.iter().map(|window| window.size)).collect()
}

/// For one axis of a transposed convolution: the kernel with that axis split into taps and phases, the window of the
/// plain convolution, and where the wanted outputs start among its interleaved results.
fn split_phases(
    kernel: &Value,
    axis: usize,
    window: Window,
    inputs: usize,
    outputs: usize,
) -> Result<(Value, Window, usize)> {
    let Window { size, stride, dilation, pad_before: crop, .. } = window;
    let reach = window.span().div_ceil(stride);
    let (kernel, taps, spacing) = if stride == 1 {
        (kernel.flip(axis)?.unsqueeze(axis + 1)?, size, dilation)
    } else {
        let mut widths = vec![(0, 0); kernel.rank()];
        widths[axis].1 = 1;
        // Positions between dilated taps or past the last one read the zero that is appended here.
        let sources = kernel.builder.tabulate(DType::I64, &[reach, stride], |index| {
            let position = (reach - 1 - index / stride) * stride + index % stride;
            (if position.is_multiple_of(dilation) { position / dilation } else { size }) as i64
        })?;
        let has_gaps = dilation > 1 || !size.is_multiple_of(stride);
        let padded = if has_gaps { kernel.pad(&widths, PadMode::ZEROS)? } else { kernel.clone() };
        (padded.take(axis, &sources)?, reach, 1)
    };
    let first = (crop / stride).min(reach - 1);
    let pad_before = reach - 1 - first;
    let pad_after = (crop + outputs).div_ceil(stride).saturating_sub(inputs);
    Ok((kernel, Window { size: taps, stride: 1, dilation: spacing, pad_before, pad_after }, crop - first * stride))
}
