//! An array: a shape over a stretch of a store.

use std::ops::Range;
use std::sync::Arc;

use super::launcher::Value;
use super::store::Store;
use crate::graph::{element_count, limits};
use crate::runtime::Tensor;
use crate::{DType, Result};

/// MXNet's numbers for the device that an array belongs to. Its elements are in host memory all the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context {
    pub dev_type: i32,
    pub dev_id: i32,
}

impl Context {
    pub const CPU: Self = Self { dev_type: 1, dev_id: 0 };
}

/// Clones are the same array.
#[derive(Clone)]
pub struct Array {
    store: Arc<Store>,
    bytes: Range<usize>,
    shape: Vec<usize>,
    context: Context,
}

impl Array {
    pub fn zeros(dtype: DType, shape: &[usize], context: Context) -> Result<Self> {
        ensure!(shape.len() <= limits::RANK, LimitExceeded, "an array cannot have {} axes", shape.len());
        let byte_len = Tensor::byte_count(dtype, shape)?;
        crate::graph::ensure_fits(byte_len)?;
        Ok(Self { store: Arc::new(Store::blank(dtype, byte_len)), bytes: 0..byte_len, shape: shape.into(), context })
    }

    pub fn holding(tensor: Tensor) -> Self {
        let (bytes, shape) = (0..tensor.bytes().len(), tensor.shape().to_vec());
        Self { store: Arc::new(Store::holding(tensor)), bytes, shape, context: Context::CPU }
    }

    /// An array of a file, where a checkpoint's prefix on its key shows that it is a trained parameter.
    pub fn loaded(key: &str, tensor: Tensor) -> Self {
        let array = Self::holding(tensor);
        if key.starts_with("arg:") || key.starts_with("aux:") {
            array.store.mark_checkpointed();
        }
        array
    }

    pub fn dtype(&self) -> DType {
        self.store.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn context(&self) -> Context {
        self.context
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype().size()
    }

    pub(super) fn is_checkpointed(&self) -> bool {
        self.store.is_checkpointed()
    }

    fn is_whole(&self) -> bool {
        self.bytes.len() == self.store.byte_len
    }

    /// A view of these positions along the first axis.
    pub fn slice(&self, rows: Range<usize>) -> Result<Self> {
        let count = self.shape.first().copied().unwrap_or(0);
        let fits = rows.start <= rows.end && rows.end <= count && count > 0;
        ensure!(fits, InvalidArgument, "an array of shape {:?} has no rows {rows:?}", self.shape);
        let row_bytes = self.bytes.len() / count;
        let mut view = self.clone();
        view.bytes = self.bytes.start + rows.start * row_bytes..self.bytes.start + rows.end * row_bytes;
        view.shape[0] = rows.len();
        Ok(view)
    }

    /// A view of one position along the first axis, without that axis unless it is the only one.
    pub fn at(&self, row: usize) -> Result<Self> {
        let mut view = self.slice(row..row.saturating_add(1))?;
        if view.shape.len() > 1 {
            view.shape.remove(0);
        }
        Ok(view)
    }

    /// A view of the first elements in another shape, where 0 keeps a size and -1 takes what is left.
    pub fn reshape(&self, sizes: &[i32]) -> Result<Self> {
        let misfit = || error!(InvalidArgument, "an array of shape {:?} cannot take the shape {sizes:?}", self.shape);
        let size = |(axis, &size): (usize, &i32)| match size {
            0 => self.shape.get(axis).copied(),
            -1 => Some(1),
            _ => usize::try_from(size).ok(),
        };
        let mut shape: Vec<usize> = sizes.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(misfit)?;
        let open: Vec<usize> = (0..sizes.len()).filter(|&axis| sizes[axis] == -1).collect();
        if let [axis] = open[..] {
            shape[axis] = self.len() / element_count(&shape)?.max(1);
        }
        let byte_len = Tensor::byte_count(self.dtype(), &shape)?;
        if open.len() > 1 || byte_len > self.bytes.len() || shape.len() > limits::RANK {
            return Err(misfit());
        }
        Ok(Self { bytes: self.bytes.start..self.bytes.start + byte_len, shape, ..self.clone() })
    }

    /// Waits for its writer, and tells how that went.
    pub fn wait(&self) -> Result<()> {
        self.store.wait()
    }

    pub fn is_ready(&self) -> bool {
        self.store.is_ready()
    }

    /// Calls `waiter` once its writer has finished, or at once if it has none.
    pub fn then(&self, waiter: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.store.then(waiter)
    }

    /// Waits for its writer, and gives the address at which its elements stay from now on.
    pub fn expose(&self) -> Result<*mut u8> {
        Ok(self.store.expose()?.wrapping_add(self.bytes.start))
    }

    /// Waits for its writer, and copies all its bytes out.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        self.store.read(self.bytes.clone(), |own| bytes.copy_from_slice(own))
    }

    /// Copies all its bytes in. The caller may have them at the array's own address.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.assign(Value::Tensor(Tensor::from_bytes(self.dtype(), &self.shape, bytes)?))
    }

    /// Its elements as they stand, in any shape. Only part of a store waits for its writer.
    pub(super) fn value(&self) -> Result<Value> {
        if self.is_whole() {
            return self.store.value();
        }
        let copy = |bytes: &[u8]| Tensor::from_bytes(self.dtype(), &self.shape, bytes);
        self.store.read(self.bytes.clone(), copy)?.map(Value::Tensor)
    }

    /// Takes a value of its type and length. Only part of a store waits for that, and for the writer of the rest.
    pub(super) fn assign(&self, value: Value) -> Result<()> {
        if self.is_whole() {
            self.store.assign(Ok(value))
        } else {
            self.store.write(self.bytes.start, value.tensor()?.bytes())
        }
    }

    /// Takes the value of an array of its type and length, which the two then share until either is written.
    pub(super) fn copy_from(&self, source: &Self) -> Result<()> {
        let is_checkpointed = source.is_checkpointed();
        self.assign(source.value()?)?;
        if is_checkpointed && self.is_whole() {
            self.store.mark_checkpointed();
        }
        Ok(())
    }

    /// Has its readers fail until it is written again.
    pub(super) fn spoil(&self, error: crate::Error) -> Result<()> {
        self.store.assign(Err(error))
    }
}
