//! Transformed weights: for each slab, `[POINTS, strips, channels / 2, lanes, 2]` int16, and then a line whose first
//! byte says whether the slab's filters are too large for exact sums.

use std::sync::Arc;

use super::super::SLAB;
use super::super::weights::{Arrangement, Filter, Packer};
use super::POINTS;
use super::transforms::{SUM_LIMIT, TAP_FACTORS, WEIGHT_GAIN};
use crate::Result;
use crate::graph::Bytes;

const FLAG_BYTES: usize = 64;

pub fn slab_bytes(channels: usize) -> usize {
    2 * POINTS * channels * SLAB + FLAG_BYTES
}

/// `None` if some weight or some sum could overflow, which trained filters are far from.
pub fn pack(packer: &Packer<'_>, [filters, channels]: [usize; 2], lanes: usize) -> Result<Option<Arc<Bytes>>> {
    let slab_bytes = slab_bytes(channels);
    let packed = packer.pack(Arrangement::Winograd, filters.div_ceil(SLAB), slab_bytes, &|slab, bytes, filter| {
        let (pairs, flag) = bytes.split_at_mut(slab_bytes - FLAG_BYTES);
        let pairs: &mut [[i16; 2]] = bytemuck::cast_slice_mut(pairs);
        let mut taps = vec![0; 9 * channels];
        let mut lines = vec![0; 3 * channels];
        let mut point = vec![0; channels];
        for column in 0..SLAB.min(filters - slab * SLAB) {
            packer.weights.read(slab * SLAB + column, filter);
            flag[0] |= u8::from(!center(filter, &mut taps));
            let first = column / lanes * lanes * channels / 2 + column % lanes;
            for (i, vertical) in TAP_FACTORS.into_iter().enumerate() {
                combine(vertical, &taps, &mut lines);
                for (j, horizontal) in TAP_FACTORS.into_iter().enumerate() {
                    combine(horizontal, &lines, &mut point);
                    let places = pairs[(6 * i + j) * channels / 2 * SLAB + first..].iter_mut().step_by(lanes);
                    places.zip(point.as_chunks().0).for_each(|(place, &pair)| *place = pair);
                }
            }
        }
    })?;
    let fits = packed.chunks_exact(slab_bytes).all(|slab| slab[slab_bytes - FLAG_BYTES] == 0);
    Ok(fits.then_some(packed))
}

/// Gives the codes less their zero point, and whether they are small enough.
fn center(filter: &Filter, taps: &mut [i16]) -> bool {
    for (tap, &code) in taps.iter_mut().zip(&filter.codes) {
        *tap = i16::from(code) - i16::from(filter.zero_points[0]);
    }
    let magnitudes = taps.iter().map(|&tap| i32::from(tap.abs()));
    let greatest = magnitudes.clone().fold(0, i32::max);
    greatest * WEIGHT_GAIN <= i16::MAX.into() && magnitudes.sum::<i32>() * i32::from(u8::MAX) < SUM_LIMIT
}

/// The weighted sum of the three thirds of `parts`.
fn combine([a, b, c]: [i16; 3], parts: &[i16], sums: &mut [i16]) {
    let (first, rest) = parts.split_at(sums.len());
    let (second, third) = rest.split_at(sums.len());
    for (((sum, &x), &y), &z) in sums.iter_mut().zip(first).zip(second).zip(third) {
        *sum = a.wrapping_mul(x).wrapping_add(b.wrapping_mul(y)).wrapping_add(c.wrapping_mul(z));
    }
}
