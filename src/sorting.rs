//! Stable sorting for all that is not in a hurry. The standard sorts add 5 to 10 kB of code at each use.

use std::cmp::Ordering;

/// The positions below `len`, in the order that `compare` gives them.
#[inline(never)]
pub fn positions(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..len).collect();
    positions.sort_unstable_by(|&a, &b| compare(a, b).then(a.cmp(&b)));
    positions
}

pub fn positions_by_key<K: Ord>(len: usize, key: impl Fn(usize) -> K) -> Vec<usize> {
    positions(len, &|a, b| key(a).cmp(&key(b)))
}

pub fn sorted<T>(items: Vec<T>, compare: impl Fn(&T, &T) -> Ordering) -> Vec<T> {
    let order = positions(items.len(), &|a, b| compare(&items[a], &items[b]));
    let mut items: Vec<Option<T>> = items.into_iter().map(Some).collect();
    order.into_iter().filter_map(|position| items[position].take()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_items_keep_their_order() {
        let items: Vec<(usize, usize)> = (0..100).map(|index| (index * 7 % 3, index)).collect();
        let result = sorted(items, |a, b| a.0.cmp(&b.0));
        assert!(result.len() == 100 && result.is_sorted());
    }
}
