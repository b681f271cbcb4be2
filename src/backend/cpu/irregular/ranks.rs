//! Sorts keys that hold an element's rank above its position. All are distinct, so any sort of them is stable.

/// Below so many keys, comparing them is quicker than clearing and summing a radix sort's counts.
const LEAST_FOR_RADIX: usize = 300;
const RANK_BYTES: usize = 4;

/// An integer that orders as the float does, with both zeros equal and NaN the greatest.
#[inline(always)]
pub fn of_float(x: f32) -> u32 {
    let bits = if x == 0.0 { 0 } else { x.to_bits() };
    if x.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

/// As [`of_float`].
pub fn of_double(x: f64) -> u64 {
    let bits = if x == 0.0 { 0 } else { x.to_bits() };
    if x.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | 1 << 63) }
}

/// The position has at most 32 bits.
#[inline(always)]
pub fn key(rank: u32, position: usize) -> u64 {
    u64::from(rank) << 32 | position as u64
}

#[inline(always)]
pub fn position(key: u64) -> usize {
    key as u32 as usize
}

/// Brings the `count` least keys to the front, in order.
pub fn sort_least<K: Ord>(keys: &mut [K], count: usize) {
    if count < keys.len() {
        keys.select_nth_unstable(count);
    }
    keys[..count].sort_unstable();
}

/// Sorts keys whose positions ascend: a radix sort from the rank's least byte, which skips bytes that all keys share.
/// `spare` is at least as long.
pub fn sort_in_position_order(keys: &mut [u64], spare: &mut [u64]) {
    let len = keys.len();
    if len < LEAST_FOR_RADIX {
        return sort_least(keys, len);
    }
    let differing_bits = keys.iter().fold(0, |bits, key| bits | key ^ keys[0]);
    let mut from = keys;
    let mut to = &mut spare[..len];
    let mut is_in_spare = false;
    for shift in (32..).step_by(8).take(RANK_BYTES) {
        let digit = |key: u64| usize::from((key >> shift) as u8);
        if digit(differing_bits) == 0 {
            continue;
        }
        let mut places = [0u32; 256];
        for &key in from.iter() {
            places[digit(key)] += 1;
        }
        let mut start = 0;
        for place in &mut places {
            start += std::mem::replace(place, start);
        }
        for &key in from.iter() {
            to[places[digit(key)] as usize] = key;
            places[digit(key)] += 1;
        }
        std::mem::swap(&mut from, &mut to);
        is_in_spare = !is_in_spare;
    }
    if is_in_spare {
        to.copy_from_slice(from);
    }
}
