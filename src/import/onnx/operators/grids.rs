//! Sampling at positions that the network computes.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{UnaryOp, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[("AffineGrid", One(affine_grid)), ("GridSample", One(grid_sample))];

#[derive(Clone, Copy)]
enum Mode {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

/// One spatial axis of the sampled image.
struct Extent {
    size: f64,
    /// How far the edges lie beyond the centres of the outer pixels.
    margin: f64,
    padding: Padding,
}

impl Extent {
    /// From -1 and 1 at the edges, to pixels.
    fn pixels(&self, normalized: &Value) -> Result<Value> {
        normalized.add(1.0)?.mul((self.size - 1.0) / 2.0 + self.margin)?.sub(self.margin)
    }

    /// Moves a position that is beyond the edges to where the padding takes its value from.
    fn confine(&self, position: &Value) -> Result<Value> {
        let width = self.size - 1.0 + 2.0 * self.margin;
        match self.padding {
            Padding::Zeros => Ok(position.clone()),
            Padding::Reflection if width > 0.0 => {
                let phase = position.add(self.margin)?.floor_mod(2.0 * width)?;
                phase.sub(width)?.abs()?.subtracted_from(width - self.margin)
            }
            Padding::Border | Padding::Reflection => position.clamp(0.0, self.size - 1.0),
        }
    }

    /// `value`, or zero where the pixel at `index` is zero padding.
    fn masked(&self, value: &Value, index: &Value) -> Result<Value> {
        match self.padding {
            Padding::Zeros => value.keep_where(&index.greater_equal(0.0)?.and(&index.less(self.size)?)?, 0),
            _ => Ok(value.clone()),
        }
    }
}

/// Keys' cubic convolution kernel with a = -0.75, at distances up to 2.
fn cubic_weight(distance: &Value) -> Result<Value> {
    let x = distance.abs()?;
    let near = x.mul(1.25)?.sub(2.25)?.mul(x.square()?)?.add(1.0)?;
    near.keep_where(&x.less_equal(1.0)?, x.sub(2.0)?.square()?.mul(x.sub(1.0)?)?.mul(-0.75)?)
}

fn borrowed(coordinates: &[(usize, Value)]) -> Vec<(usize, &Value)> {
    coordinates.iter().map(|(axis, coordinate)| (*axis, coordinate)).collect()
}

fn grid_sample(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let grid = call.input(1)?.to_float()?;
    let rank = x.rank();
    let last = grid.axis(-1)?;
    let fits = rank > 2 && grid.rank() == rank && grid.shape()[0] == x.shape()[0] && grid.shape()[last] == rank - 2;
    ensure!(fits, InvalidModel, "the grid {grid:?} does not fit {x:?}");
    ensure!(rank <= 5, Unsupported, "it samples more than 3 axes");
    let modes = [
        ("linear", Mode::Linear),
        ("bilinear", Mode::Linear),
        ("nearest", Mode::Nearest),
        ("cubic", Mode::Cubic),
        ("bicubic", Mode::Cubic),
    ];
    let paddings = [("zeros", Padding::Zeros), ("border", Padding::Border), ("reflection", Padding::Reflection)];
    let mode = call.choice("mode", &modes)?;
    let padding = call.choice("padding_mode", &paddings)?;
    let margin = if call.flag("align_corners")? { 0.0 } else { 0.5 };

    // The points run along a new axis 2; cubic taps run along the spatial axes after it.
    let images = x.unsqueeze(2)?;
    let mut points = vec![x.shape()[0], 1, grid.shape()[1..last].iter().product()];
    points.resize(rank + 1, 1);
    let mut coordinates = Vec::new();
    let mut weights = call.builder.full(grid.dtype(), &[], 1)?;
    for axis in 3..=rank {
        let extent = Extent { size: images.size(axis)? as f64, margin, padding };
        let position = extent.pixels(&grid.at(last, rank - axis)?.reshape(&points)?)?;
        let coordinate = match mode {
            Mode::Linear if padding == Padding::Zeros => position,
            Mode::Linear => extent.confine(&position)?.clamp(0.0, extent.size - 1.0)?,
            Mode::Nearest => extent.confine(&position.unary(UnaryOp::RoundHalfEven)?)?,
            Mode::Cubic => {
                let taps = position.floor()?.sub(1.0)?.add(call.builder.iota(grid.dtype(), 4, axis, rank + 1)?)?;
                weights = weights.mul(cubic_weight(&taps.sub(&position)?)?)?;
                extent.confine(&taps)?
            }
        };
        weights = extent.masked(&weights, &coordinate)?;
        coordinates.push((axis, coordinate));
    }
    let sampled = match mode {
        Mode::Linear => images.sample_linear(&borrowed(&coordinates))?,
        Mode::Nearest => images.gather(&borrowed(&coordinates))?.keep_where(&weights, 0)?,
        Mode::Cubic => {
            let taps = images.to_float()?.gather(&borrowed(&coordinates))?;
            taps.mul(weights.convert(taps.dtype())?)?.sum(&images.all_axes()[3..], true)?.convert(x.dtype())?
        }
    };
    sampled.reshape(&[&x.shape()[..2], &grid.shape()[1..last]].concat())
}

fn affine_grid(call: &Call) -> Result<Value> {
    let theta = call.input(0)?;
    let size = call.required_sizes(1, "size")?;
    let aligned = call.flag("align_corners")?;
    let [batch, rank, columns] = theta.dims()?;
    let fits = columns == rank + 1 && size.len() == rank + 2 && size[0] == batch;
    ensure!(fits, InvalidModel, "the matrices {theta:?} do not fit the size {size:?}");
    let column = |index| theta.at(2, index)?.reshape_axes(1..1, &vec![1; rank]);
    (0..rank).try_fold(column(rank)?, |sum, axis| {
        let len = size[axis + 2];
        let width = (len as f64 - if aligned { 1.0 } else { 0.0 }).max(1.0);
        let position = |index: usize| ((2 * index + 1) as f64 - len as f64) / width;
        let positions = call.builder.tabulate(theta.dtype(), &[len], position)?.along(axis + 1, rank + 2)?;
        sum.add(column(rank - 1 - axis)?.mul(positions)?)
    })
}
