//! The primitives. Each lists its inputs in order; `eval` gives it its exact meaning.
//!
//! An input that is called dense is row-major without gaps, but may start at any offset of its node's buffer. Other
//! inputs have any strides. Only [`Op::Map`] meets empty tensors, and then as an empty output of the graph.

use super::quantized::QuantizedConv;
use super::{Activation, Expr, Recurrence, Tensor};
use crate::Result;

#[derive(Clone, Debug)]
pub enum Op {
    /// Set by the caller before a run.
    Input,
    Constant(Tensor),
    Map(Map),
    /// Joins inputs of the node's type and rank along an axis.
    Concat {
        axis: usize,
    },
    /// Float32. Inputs: dense images `[n, h, w, c]`; constant weights `[filters, kernel h, kernel w, c / groups]`;
    /// and optionally a dense residual as long as the result, `[n, out h, out w, filters]`.
    /// A product with a constant matrix is a 1x1 convolution of one image `[1, 1, rows, c]`.
    Conv(Box<Conv>),
    /// A convolution whose weights stay narrow. The type lists its inputs.
    QuantizedConv(Box<QuantizedConv>),
    /// Float32; the greatest also of uint8 and int8. Input: dense images `[n, h, w, c]`. Result: `[n, out h, out w, c]`.
    Pool(Pool),
    /// Float32. Inputs: `[batch.., m, k]` and `[batch.., k, n]` with equal batch sizes, of any number of axes. In each,
    /// one of the last two axes has stride 1. Result: `[batch.., m, n]`.
    MatMul,
    /// Float32. Input: dense `[rows, n]`. Softmax, or its logarithm, of each row.
    Softmax {
        log: bool,
    },
    /// Float32. Inputs: dense `[rows, n]`, scale `[n]` and bias `[n]`. Subtracts each row's mean if `center`, divides
    /// by `sqrt(mean of squares + epsilon)`, then scales and shifts.
    Normalize {
        epsilon: f32,
        center: bool,
    },
    /// Float32. Inputs: queries `[b, heads, t, d]`, keys `[b, groups, s, d]` and values `[b, groups, s, e]`, each with
    /// a last stride of 1, and optionally a mask `[b, heads, t, s]`. A group serves a run of heads.
    /// Result: `softmax(scale * queries x keys^T + mask) x values`, stored as `[b, t, heads, e]`.
    Attention(Attention),
    /// Only for a back end that `grows_caches`. Inputs: a whole cache of the node's type and shape; dense new elements,
    /// which differ in shape only along `axis`; and one int64, the slack. Result: the cache, with the new elements in
    /// the places that end at `end - slack`, or else start at 0. It may be given the cache's own memory.
    Append {
        axis: usize,
        end: usize,
    },
    /// Input: dense `[rows, n]` of float32, float64 or int64. Result: int64 `[rows, k]`, the positions of each row's
    /// first `k` elements in sorted order. Equal elements keep their order, and NaN is the greatest.
    Sort {
        descending: bool,
    },
    /// Inputs, all dense and flat: the initial result; int64 positions; as many updates. Updates apply in order, and
    /// one whose position is out of range is dropped. Float32, float64 or int64.
    Scatter(ScatterOp),
    /// Input: dense `[outer, n, inner]` of float32, float64 or int64. Running sums along `n`, each including its own.
    CumulativeSum,
    /// Float32, dense. Inputs: boxes `[batch, n, 4]` as `x1, y1, x2, y2`, best first; classes `[batch, n]`, negative
    /// for a box to leave out. A box is kept unless a kept one of its class overlaps it too much.
    /// Result: int64 `[batch, k]`, the positions of the first `k` kept boxes, then -1.
    Nms(Nms),
    /// Float32, dense. Inputs: boxes `[batch, n, 4]` as for `Nms`, in any order; scores `[batch, classes, n]`; and
    /// optionally one number, which a score must exceed. For each image and class in turn, those boxes are ranked as a
    /// descending `Sort` would, and the first `k` that `Nms` keeps of them are selected.
    /// Result: int64 `[batch, classes, k, 3]`, read as one list of rows: `image, class, box` for each, then -1.
    SelectBoxes(Nms),
    /// Float32, dense. Inputs: images `[n, h, w, c]`; regions `[r, 9]`, each `image, y, x, dy/di, dx/di, dy/dj, dx/dj,
    /// count i, count j`: a grid of points from `y, x`. Result: `[r, c]`, pooled over each region's points, or zeros
    /// for a region with no point or no such image. Counts stop at [`limits::REGION_SAMPLES`](super::limits).
    RegionPool(RegionMode),
    /// Float32 or float64. Inputs, all dense: see [`RecurrenceInputs`](super::RecurrenceInputs). Result, flat: the
    /// outputs `[steps, batch, width]`, the last state `[batch, width]`, and an LSTM's last memory `[batch, hidden]`.
    Recurrence(Box<Recurrence>),
}

impl Op {
    /// A word for profiles and messages.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Constant(_) => "constant",
            Self::Map(Map { reduction: None, .. }) => "map",
            Self::Map(_) => "reduce",
            Self::Concat { .. } => "concat",
            Self::Conv(_) => "conv",
            Self::QuantizedConv(_) => "quantized_conv",
            Self::Pool(_) => "pool",
            Self::MatMul => "matmul",
            Self::Softmax { .. } => "softmax",
            Self::Normalize { .. } => "normalize",
            Self::Attention(_) => "attention",
            Self::Append { .. } => "append",
            Self::Sort { .. } => "sort",
            Self::Scatter(_) => "scatter",
            Self::CumulativeSum => "cumsum",
            Self::Nms(_) => "nms",
            Self::RegionPool(_) => "region_pool",
            Self::Recurrence(_) => "recurrence",
            Self::SelectBoxes(_) => "select_boxes",
        }
    }
}

/// An expression over a loop nest. Every input has the nest's shape: the node's own, then the reduced axes.
/// What is reduced is float32, float64 or int64, and booleans meet no arithmetic but `Max`, `Min` and comparisons.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Map {
    pub expr: Expr,
    pub reduction: Option<Reduction>,
}

impl Map {
    /// Bounds that every map keeps, so that registers and kernel arguments are few and fusing takes linear time.
    pub const MOST_INSTRUCTIONS: usize = 96;
    pub const MOST_INPUTS: usize = 16;
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Reduction {
    pub op: ReduceOp,
    /// The sizes of the reduced axes, none of them 0.
    pub shape: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    /// Floats only.
    Mean,
    Product,
    /// NaN if any element is.
    Max,
    /// NaN if any element is.
    Min,
    /// The int64 row-major position, among the reduced axes, of the first greatest element. NaN counts as -infinity.
    ArgMax,
    /// As `ArgMax`; NaN counts as infinity.
    ArgMin,
}

/// A sliding window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

impl Window {
    /// The window that picks each element once.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

    /// Checks that nothing is 0 that must not be, or so large that positions would overflow.
    pub fn validate(&self) -> Result<()> {
        let Self { size, stride, dilation, pad_before, pad_after } = *self;
        let extent = [size.saturating_mul(dilation), stride, pad_before, pad_after];
        ensure!(
            size > 0 && stride > 0 && dilation > 0 && extent.iter().all(|&n| n < 1 << 28),
            InvalidModel,
            "invalid window: size {size}, stride {stride}, dilation {dilation}, padding {pad_before} and {pad_after}"
        );
        Ok(())
    }

    /// The number of windows that fit an axis of `len` elements with its padding.
    pub fn count(&self, len: usize) -> Result<usize> {
        self.validate()?;
        let span = self.span();
        let padded = len + self.pad_before + self.pad_after;
        ensure!(span <= padded, InvalidModel, "a window of {span} does not fit a padded size of {padded}");
        Ok((padded - span) / self.stride + 1)
    }

    /// The distance from the first tap to the last, both included.
    pub fn span(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// How many taps of window number `output` fall inside an axis of `len` elements, with or without its padding.
    pub fn counted_taps(&self, output: usize, len: usize, count_padding: bool) -> usize {
        let start = self.pad_before;
        let end = self.pad_before + len;
        let (start, end) = if count_padding { (0, end + self.pad_after) } else { (start, end) };
        let taps_before =
            |limit: usize| limit.saturating_sub(output * self.stride).div_ceil(self.dilation).min(self.size);
        taps_before(end) - taps_before(start)
    }

    /// Where `tap` of window number `output` falls; padding is negative or past the input's end.
    pub fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.pad_before as isize
    }
}

#[derive(Clone, Debug)]
pub struct Conv {
    /// Along height and width. Padding is zeros.
    pub window: [Window; 2],
    pub groups: usize,
    pub epilogue: Epilogue,
}

/// What follows a convolution's sum, in this order: `scale`, `bias`, the residual, and `slopes` or `activation`
/// (never both). The tensors are float32 `[filters]`. Back ends fold `scale` into the weights as they pack them.
#[derive(Clone, Debug, Default)]
pub struct Epilogue {
    pub scale: Option<Tensor>,
    pub bias: Option<Tensor>,
    /// Multiplies results that are not positive.
    pub slopes: Option<Tensor>,
    pub activation: Option<Activation>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub scale: f32,
    /// Whether keys and values are a cache, which only happens in a graph with an `Append`. A last input, one int64, is
    /// then the slack: so many of the last keys, but never all, are left out.
    pub is_padded: bool,
    /// Whether a query whose softmax is NaN, as when all its keys are masked, gives zeros.
    pub zeroes_empty_rows: bool,
}

impl Attention {
    /// The inputs but for the slack, and the slack if there is one.
    pub fn split_slack<T>(self, inputs: &[T]) -> (&[T], &[T]) {
        inputs.split_at(inputs.len() - usize::from(self.is_padded))
    }
}

/// The node's shape gives the number of windows; the last may reach past the padding, and taps there never count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    /// Along height and width.
    pub window: [Window; 2],
    pub kind: PoolKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// Of the taps inside the image; the lowest finite number where there is none. NaN may or may not be passed on.
    Max,
    Sum,
    /// The sum over the number of taps inside the image, or inside image and padding; that number is at least 1.
    Average {
        count_padding: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScatterOp {
    Replace,
    Add,
    Mul,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nms {
    /// The intersection over union above which a box is suppressed.
    pub threshold: f32,
    /// Whether reaching the threshold is enough.
    pub inclusive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RegionMode {
    /// The greatest of the pixels at the points, which are whole numbers and clamped to the image.
    Max,
    /// The mean of those pixels.
    Mean,
    /// The mean of bilinear samples. A point more than one pixel outside the image is 0; others are clamped to it.
    BilinearMean,
    /// The greatest of the weighted corner pixels of those samples.
    BilinearMax,
}
