//! Elements that lie misaligned in a mapped file, as most of an ONNX file's do.
//!
//! They are copied only when something reads them as elements. Weights that are packed straight from the file never are.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::{Bytes, Memory, Storage};
use crate::Result;
use crate::lock::lock;

pub(super) struct Realigned {
    file: Storage,
    range: Range<usize>,
    /// Had from the start, so that copying cannot fail. It takes no memory until then.
    room: Mutex<Option<Bytes>>,
    copy: OnceLock<Bytes>,
}

impl Realigned {
    pub fn new(file: Storage, range: Range<usize>) -> Result<Self> {
        let room = Mutex::new(Some(Bytes::zeroed(range.len())?));
        Ok(Self { file, range, room, copy: OnceLock::new() })
    }

    fn in_file(&self) -> &[u8] {
        &(*self.file).as_ref()[self.range.clone()]
    }
}

impl AsRef<[u8]> for Realigned {
    fn as_ref(&self) -> &[u8] {
        self.copy.get_or_init(|| {
            let mut copy = lock(&self.room).take().expect("it is taken once");
            copy.copy_from_slice(self.in_file());
            self.file.set_aside(self.in_file());
            copy
        })
    }
}

impl Memory for Realigned {
    fn unaligned(&self) -> &[u8] {
        match self.copy.get() {
            Some(copy) => copy,
            None => self.in_file(),
        }
    }

    fn set_aside(&self, bytes: &[u8]) {
        self.file.set_aside(bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::graph::{DType, Layout, Tensor};

    struct File(Bytes);

    impl AsRef<[u8]> for File {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Memory for File {
        fn is_file(&self) -> bool {
            true
        }
    }

    #[test]
    fn looking_at_misaligned_weights_copies_nothing() {
        const COUNT: usize = 1 << 17;
        let values: Vec<f32> = (0..COUNT).map(|index| index as f32 - 2.5).collect();
        let file = Arc::new(File(Bytes::copy_of(&[&[0], bytemuck::cast_slice::<_, u8>(&values)].concat()).unwrap()));
        let weights = Tensor::within(file.clone(), 1, DType::F32, &[COUNT]).unwrap();

        assert!(!weights.keeps_small_values() && !weights.is_for_counting());
        assert_eq!(weights.greatest_magnitude(), values[COUNT - 1]);
        assert_eq!(weights.floats(1, 2, 2), [-1.5, 0.5]);
        assert_eq!(weights.cast(DType::F64).unwrap().elements::<f64>()[0], -2.5);
        let part = weights.select(&Layout { offset: 3, ..Layout::dense(&[2]) }).unwrap();
        assert_eq!(weights.unaligned_bytes().as_ptr(), file.0[1..].as_ptr());

        assert_eq!(part.elements::<f32>(), [0.5, 1.5]);
    }
}
