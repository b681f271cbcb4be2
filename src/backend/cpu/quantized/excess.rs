//! Makes weights fit [`SmallPairs`]. Where two neighbours are too large together, the excess is taken out of the first
//! and listed behind the strip, and plain arithmetic adds its products afterwards. Trained filters have few such pairs.

use std::sync::Arc;

use super::SLAB;
use super::gemm::Product;
use super::weights::{Arrangement, Packer};
use crate::Result;
use crate::backend::cpu::simd::integers::SmallPairs;
use crate::graph::Bytes;

/// An entry is the weight's position as two bytes, its lane, and the excess, which is 0 after the last entry.
pub const ENTRY_BYTES: usize = 4;
/// With more entries than one for so many positions of a strip, widening all weights is quicker. Measured on Zen 3, with
/// ResNet-50.
const POSITIONS_PER_ENTRY: usize = 20;

/// How much of the first of two unsigned codes does not fit.
fn excess(pair: [u8; 2], middle: u8) -> i32 {
    let sum = i32::from(pair[0]) + i32::from(pair[1]) - 2 * i32::from(middle);
    sum - sum.clamp(-SmallPairs::MOST, SmallPairs::MOST)
}

/// How many entries each strip needs. Plans share it as they share packed weights.
pub struct Census(Arc<Bytes>);

impl Census {
    /// For so many groups of so many filters.
    pub fn take(packer: &Packer<'_>, groups: usize, filters: usize, lanes: usize) -> Result<Self> {
        let strips = filters.div_ceil(lanes);
        let middle = packer.weights.middle();
        let counts = packer.pack(Arrangement::Census { groups }, groups * strips, 4, &|index, count, filter| {
            let first = index % strips * lanes;
            let mut entries = 0;
            for lane in 0..lanes.min(filters - first) {
                packer.weights.read(index / strips * filters + first + lane, filter);
                entries += filter.codes.as_chunks().0.iter().filter(|&&pair| excess(pair, middle) != 0).count();
            }
            count.copy_from_slice(&(entries as u32).to_ne_bytes());
        });
        counts.map(Self)
    }

    /// The entries that the fullest strip needs, if it pays to list them.
    pub fn room(&self, depth: usize) -> Option<usize> {
        let counts = self.0.elements::<u32>().iter().map(|&count| count as usize);
        let most = counts.clone().max()?;
        (counts.clone().sum::<usize>() * POSITIONS_PER_ENTRY <= counts.len() * depth && most <= depth / 2)
            .then_some(most)
    }
}

/// Moves the excess of a filter's codes to the start of `entries`, and gives those that are still free.
pub fn extract<'a>(codes: &mut [u8], middle: u8, lane: usize, mut entries: &'a mut [u8]) -> &'a mut [u8] {
    for (index, pair) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let excess = excess(*pair, middle);
        if excess != 0 {
            let (entry, rest) = entries.split_at_mut(ENTRY_BYTES);
            let [low, high] = (2 * index as u16).to_le_bytes();
            entry.copy_from_slice(&[low, high, lane as u8, excess as u8]);
            pair[0] = pair[0].wrapping_sub(excess as u8);
            entries = rest;
        }
    }
    entries
}

/// Adds the products of a strip's entries to the sums of the filters from `first_column` on.
///
/// # Safety
/// The product describes valid rows of unsigned bytes and sums that are this thread's, and the entries are a strip's.
pub unsafe fn add_products(product: &Product, first_column: usize, entries: &[u8]) {
    for &[low, high, lane, excess] in entries.as_chunks().0.iter().take_while(|entry| entry[3] != 0) {
        let codes = product.rows.wrapping_add(u16::from_le_bytes([low, high]).into());
        let sums = product.sums.wrapping_add(first_column + usize::from(lane));
        for row in 0..product.row_count {
            // SAFETY: passed on to the caller.
            unsafe {
                let term = i32::from(*codes.add(row * product.row_pitch)) * i32::from(excess.cast_signed());
                *sums.add(row * SLAB) = (*sums.add(row * SLAB)).wrapping_add(term);
            }
        }
    }
}
