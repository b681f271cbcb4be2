//! Cuts a loop nest into tiles: rows of adjacent iterations of one axis, taken from the axes just outside it.

use super::order;
use crate::graph::{Layout, Map, Node};
use crate::sorting;

/// The most elements of a tile.
pub const TILE: usize = 1024;

/// How a tile lies in one buffer.
pub struct Access {
    /// Where each row starts, from the tile's first element.
    pub rows: Vec<isize>,
    pub column_stride: isize,
    /// Whether it lies just as in a register.
    pub contiguous: bool,
    /// Whether all of it is one element.
    pub uniform: bool,
    /// Whether every tile starts at the same element, and has the same columns unless it is uniform.
    pub stationary: bool,
}

impl Access {
    /// The starts of a tile's rows and their length, with the whole tile as one row where it can be.
    pub fn runs(&self, tile: &Tile) -> (&[isize], usize) {
        if self.contiguous || self.uniform { (&[0], tile.len()) } else { (&self.rows[..tile.rows], tile.columns) }
    }
}

/// An axis along which one tile follows another.
struct Loop {
    count: usize,
    /// Of the axis, and of a tile along it.
    size: usize,
    extent: usize,
    role: Role,
    /// From one tile to the next, in each input and then the output.
    strides: Vec<isize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Columns,
    /// The outermost axis of the rows, so a short tile has the first rows of a full one.
    Rows,
    Outside,
}

#[derive(Clone, Copy)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// The position of the first element in each input, and in the output.
    pub inputs: [isize; Map::MOST_INPUTS],
    pub output: isize,
}

impl Tile {
    pub fn len(&self) -> usize {
        self.rows * self.columns
    }
}

pub struct Tiling {
    pub inputs: Vec<Access>,
    pub output: Access,
    /// A group is the consecutive tiles that reduce to the same outputs: without a reduction, one tile.
    pub groups: usize,
    pub tiles_per_group: usize,
    /// The iterations that reduce to one output.
    pub reduced_len: usize,
    /// Whether columns belong to different outputs, and only rows are reduced.
    pub keeps_columns: bool,
    first: Tile,
    /// Innermost first, the reduced ones before the others.
    loops: Vec<Loop>,
}

impl Tiling {
    pub fn new(node: &Node, threads: usize) -> Self {
        let shape = node.loop_shape();
        let kept = node.shape.len();
        let mut output = Layout::dense(&node.shape);
        output.strides.resize(shape.len(), 0);
        let layouts: Vec<&Layout> = node.inputs.iter().map(|input| &input.layout).chain([&output]).collect();
        let (order, most_columns) = order::choose(node, &shape, &layouts, threads);

        let mut loops = Vec::new();
        let mut row_axes = Vec::new();
        let mut room = TILE;
        let mut columns = 1;
        for (depth, &axis) in order.iter().rev().enumerate() {
            let size = shape[axis];
            let extent = if depth == 0 { size.min(most_columns) } else { size.div_ceil(size.div_ceil(room)) };
            let role = if depth == 0 {
                Role::Columns
            } else if extent > 1 {
                Role::Rows
            } else {
                Role::Outside
            };
            match role {
                Role::Columns => columns = extent,
                Role::Rows => row_axes.push((axis, extent)),
                Role::Outside => {}
            }
            let whole = extent == size || depth == 0 && most_columns < TILE;
            room = if whole { room / extent } else { 1 };
            if extent < size {
                let strides = layouts.iter().map(|layout| layout.strides[axis] * extent as isize).collect();
                loops.push((axis < kept, Loop { count: size.div_ceil(extent), size, extent, role, strides }));
            }
        }
        let loops = sorting::sorted(loops, |a, b| a.0.cmp(&b.0));
        let count = |kept: bool| loops.iter().filter(|(is_kept, _)| *is_kept == kept).map(|(_, l)| l.count).product();
        let (groups, tiles_per_group): (usize, usize) = (count(true), count(false));
        let loops: Vec<Loop> = loops.into_iter().map(|(_, along)| along).collect();

        let columns_vary = loops.iter().any(|along| along.role == Role::Columns);
        let access = |(operand, layout): (usize, &&Layout)| {
            let mut rows = vec![0];
            for &(axis, extent) in &row_axes {
                let inner = std::mem::take(&mut rows);
                rows.extend(
                    (0..extent as isize).flat_map(|i| inner.iter().map(move |row| row + i * layout.strides[axis])),
                );
            }
            let column_stride = order.last().map_or(1, |&axis| layout.strides[axis]);
            let packed = rows.iter().enumerate().all(|(row, &start)| start == (row * columns) as isize);
            let contiguous = column_stride == 1 && packed && (rows.len() == 1 || !columns_vary);
            let uniform = column_stride == 0 && rows.iter().all(|&start| start == 0);
            let stationary = (uniform || !columns_vary) && loops.iter().all(|along| along.strides[operand] == 0);
            Access { rows, column_stride, contiguous, uniform, stationary }
        };
        let mut inputs: Vec<Access> = layouts.iter().enumerate().map(access).collect();
        let output = inputs.remove(node.inputs.len());
        let starts = std::array::from_fn(|input| node.inputs.get(input).map_or(0, |view| view.layout.offset));
        Self {
            first: Tile { rows: output.rows.len(), columns, inputs: starts, output: 0 },
            inputs,
            output,
            groups: if node.is_empty() { 0 } else { groups },
            tiles_per_group,
            reduced_len: shape[kept..].iter().product(),
            keeps_columns: order.last().is_none_or(|&axis| axis < kept),
            loops,
        }
    }

    /// The first tile, which no other exceeds in rows or columns.
    pub fn fullest_tile(&self) -> Tile {
        self.first
    }

    pub fn tile(&self, mut index: usize) -> Tile {
        let mut tile = self.first;
        for along in &self.loops {
            let at = index % along.count;
            index /= along.count;
            let (inputs, output) = along.strides.split_at(self.inputs.len());
            for (start, stride) in tile.inputs.iter_mut().zip(inputs) {
                *start += at as isize * stride;
            }
            tile.output += at as isize * output[0];
            let left = along.size - at * along.extent;
            match along.role {
                Role::Columns if left < along.extent => tile.columns = left,
                Role::Rows if left < along.extent => tile.rows = tile.rows / along.extent * left,
                _ => {}
            }
        }
        tile
    }
}
