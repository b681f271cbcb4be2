//! MXNet's `.params` format: a list of arrays, then a list of their keys. All numbers are little-endian.

use std::ops::Range;

use crate::Result;
use crate::graph::limits::RANK;
use crate::graph::{DType, Tensor, element_count};
use crate::import::arrays::{Array, Element};
use crate::import::limits;

const LIST_MAGIC: u64 = 0x112;
/// Sizes are 64 bits wide. Before this layout an array began with its rank, and sizes had 32 bits.
const V1_MAGIC: u32 = 0xF993_FAC8;
/// Adds sparse storage.
const V2_MAGIC: u32 = 0xF993_FAC9;
/// NumPy shapes: rank 0 is a scalar, no longer an absent array.
const V3_MAGIC: u32 = 0xF993_FACA;

/// Whether the file starts as `.params` does, however early it was cut.
pub fn is_params(file: &[u8]) -> bool {
    !file.is_empty() && file.iter().zip(LIST_MAGIC.to_le_bytes()).all(|(&found, expected)| found == expected)
}

pub fn locate(file: &[u8]) -> Result<Vec<Array>> {
    Reader { file, position: 0 }.list().map_err(|error| error.context("the .params file is cut short or damaged"))
}

/// The positions of a sparse array's values.
pub enum Sparsity {
    /// Whole rows are stored.
    Rows { rows: Indices },
    /// Compressed sparse rows of a matrix.
    Csr { row_starts: Indices, columns: Indices },
}

/// A list of integers in the file.
pub struct Indices {
    element: Element,
    bytes: Range<usize>,
}

impl Indices {
    /// Entry `index`, which must be below `bound`.
    fn get(&self, file: &[u8], index: usize, bound: usize) -> Result<usize> {
        ensure!(index < self.bytes.len() / self.element.size(), InvalidModel, "the sparse array has too few indices");
        let value = self.element.read(&file[self.bytes.clone()], index).as_i64();
        let valid = usize::try_from(value).ok().filter(|&value| value < bound);
        valid.ok_or_else(|| error!(InvalidModel, "the sparse index {value} is not in 0..{bound}"))
    }
}

impl Sparsity {
    pub fn densify(&self, file: &[u8], array: &Array) -> Result<Tensor> {
        let dtype = array.element.dtype();
        let values = &file[array.values.clone()];
        let count = values.len() / array.element.size();
        Tensor::build(dtype, &array.shape, |dense| {
            if count == 0 {
                return Ok(());
            }
            ensure!(!dense.is_empty() && !array.shape.is_empty(), InvalidModel, "an empty sparse array has values");
            let height = array.shape[0];
            let width = array.shape[1..].iter().product::<usize>();
            let mut put = |value: usize, position| array.element.read(values, value).write(dtype, dense, position);
            match self {
                Self::Rows { rows } => {
                    for value in 0..count {
                        put(value, rows.get(file, value / width, height)? * width + value % width);
                    }
                }
                Self::Csr { row_starts, columns } => {
                    let mut start = 0;
                    for row in 0..height {
                        let end = row_starts.get(file, row + 1, count + 1)?;
                        let is_in_order = row_starts.get(file, row, count + 1)? == start && start <= end;
                        ensure!(is_in_order, InvalidModel, "row {row} of the sparse array is out of order");
                        for value in start..end {
                            put(value, row * width + columns.get(file, value, width)?);
                        }
                        start = end;
                    }
                    ensure!(start == count, InvalidModel, "the sparse array has values past its last row");
                }
            }
            Ok(())
        })
    }
}

struct Reader<'a> {
    file: &'a [u8],
    position: usize,
}

impl Reader<'_> {
    fn list(&mut self) -> Result<Vec<Array>> {
        self.take(16)?; // The magic, and a reserved word.
        let count = self.count("arrays")?;
        let mut arrays = Vec::new();
        for index in 0..count {
            arrays.push(self.array().map_err(|error| error.context(format_args!("array {index} of {count}")))?);
        }
        let keys = self.count("keys")?;
        ensure!(keys == 0 || keys == count, InvalidModel, "it has {keys} keys for {count} arrays");
        for array in &mut arrays[..keys] {
            let len = self.u64()?;
            array.key = String::from_utf8_lossy(&self.file[self.take(len)?]).into_owned();
        }
        Ok(arrays)
    }

    fn array(&mut self) -> Result<Array> {
        let magic = self.u32()?;
        let index_lists = match magic {
            V2_MAGIC | V3_MAGIC => match self.u32()? as i32 {
                -1 | 0 => 0,
                storage @ (1 | 2) => storage as usize,
                storage => bail!(InvalidModel, "unknown storage type {storage}"),
            },
            _ => 0,
        };
        let stored_shape = if index_lists > 0 { self.shape()? } else { None };
        let shape = match magic {
            V1_MAGIC | V2_MAGIC | V3_MAGIC => self.shape()?,
            rank => Some(self.sizes(rank, |reader| Ok(reader.u32()?.into()))?),
        };
        let Some(shape) = shape.filter(|shape| magic == V3_MAGIC || !shape.is_empty()) else {
            let element = Element::Native(DType::F32);
            return Ok(Array { key: String::new(), element, shape: vec![0], values: 0..0, sparsity: None });
        };
        self.take(8)?; // The device that it was saved from.
        let element = self.element()?;
        let mut index_headers = Vec::new();
        for _ in 0..index_lists {
            index_headers.push((self.element()?, self.shape()?.unwrap_or(vec![0])));
        }
        let values = self.elements(element, stored_shape.as_ref().unwrap_or(&shape))?;
        let mut lists = Vec::new();
        for (element, shape) in index_headers {
            lists.push(Indices { element, bytes: self.elements(element, &shape)? });
        }
        let mut lists = lists.into_iter();
        let sparsity = match (lists.next(), lists.next()) {
            (Some(row_starts), Some(columns)) => Some(Sparsity::Csr { row_starts, columns }),
            (rows, _) => rows.map(|rows| Sparsity::Rows { rows }),
        };
        Ok(Array { key: String::new(), element, shape, values, sparsity })
    }

    /// `None` for the unknown shape of an absent array.
    fn shape(&mut self) -> Result<Option<Vec<usize>>> {
        match self.u32()? {
            u32::MAX => Ok(None),
            rank => self.sizes(rank, |reader| Ok(reader.u64()? as i64)).map(Some),
        }
    }

    fn sizes(&mut self, rank: u32, read_size: fn(&mut Self) -> Result<i64>) -> Result<Vec<usize>> {
        ensure!(rank as usize <= RANK, InvalidModel, "it has {rank} axes, over the limit of {RANK}");
        let mut sizes = Vec::new();
        for _ in 0..rank {
            let size = read_size(self)?;
            sizes.push(usize::try_from(size).map_err(|_| error!(InvalidModel, "an axis has size {size}"))?);
        }
        Ok(sizes)
    }

    fn element(&mut self) -> Result<Element> {
        Ok(match self.u32()? as i32 {
            8 => Element::I16,
            9 => Element::U16,
            10 => Element::U32,
            11 => Element::U64,
            12 => Element::Bf16,
            flag => Element::Native(DType::from_flag(flag).ok_or_else(|| error!(InvalidModel, "unknown type {flag}"))?),
        })
    }

    fn elements(&mut self, element: Element, shape: &[usize]) -> Result<Range<usize>> {
        let count = element_count(shape).map_err(|_| error!(InvalidModel, "shape {shape:?} is too large"))?;
        self.take(count as u64 * element.size() as u64)
    }

    fn count(&mut self, what: &str) -> Result<usize> {
        let count = self.u64()?;
        let most = limits::SOURCE_NODES;
        ensure!(count <= most as u64, InvalidModel, "it claims {count} {what}, over the limit of {most}");
        Ok(count as usize)
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le(bytemuck::pod_read_unaligned(&self.file[self.take(4)?])))
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le(bytemuck::pod_read_unaligned(&self.file[self.take(8)?])))
    }

    fn take(&mut self, len: u64) -> Result<Range<usize>> {
        let start = self.position;
        let left = self.file.len() - self.position;
        ensure!(len <= left as u64, InvalidModel, "{len} bytes are needed at offset {start}, and {left} are left");
        self.position += len as usize;
        Ok(start..self.position)
    }
}
