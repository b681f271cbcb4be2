//! The matrices of Winograd's minimal filtering, for the points 0, ±p for a few p, and infinity, in that order.
//!
//! With `n` points, `n - taps + 1` outputs of a filter cost `n` products.

/// The most points of a transform.
pub const MOST: usize = 12;
/// The most that the portable kernels have code for.
pub const MOST_UNTUNED: usize = 8;

/// Each number of points that has kernels, and about how much it multiplies rounding errors. One point is no transform.
pub const ERROR_GROWTH: [(usize, f32); 6] = [(1, 1.0), (4, 1.3), (6, 2.3), (8, 4.5), (10, 10.0), (12, 24.0)];

/// The positive points: those multiples of 1/16 with the least growth of errors.
pub const fn positive(points: usize) -> &'static [f64] {
    match points {
        4 => &[1.0],
        6 => &[0.625, 1.5625],
        8 => &[0.5, 1.0, 2.0],
        10 => &[0.4375, 0.8125, 1.25, 2.375],
        12 => &[0.375, 0.6875, 1.0, 1.4375, 2.75],
        _ => &[],
    }
}

/// The coefficients, from the constant up, of the product of `s - p^2` over all positive points but number `skipped`.
pub const fn vanishing(points: usize, skipped: usize) -> [f32; MOST / 2] {
    let roots = positive(points);
    let mut product = [0.0f64; MOST / 2];
    let mut index = 0;
    product[0] = 1.0;
    while index < roots.len() {
        let mut power = MOST / 2;
        while index != skipped && power > 0 {
            power -= 1;
            let lower = if power == 0 { 0.0 } else { product[power - 1] };
            product[power] = lower - product[power] * roots[index] * roots[index];
        }
        index += 1;
    }
    let mut rounded = [0.0; MOST / 2];
    let mut power = 0;
    while power < MOST / 2 {
        rounded[power] = product[power] as f32;
        power += 1;
    }
    rounded
}

/// [`vanishing`] for each positive point.
pub const fn all_vanishing(points: usize) -> [[f32; MOST / 2]; MOST / 2] {
    let mut all = [[0.0; MOST / 2]; MOST / 2];
    let mut index = 0;
    while index < MOST / 2 {
        all[index] = vanishing(points, index);
        index += 1;
    }
    all
}

/// The powers of each positive point.
pub const fn powers(points: usize) -> [[f32; MOST]; MOST / 2] {
    let roots = positive(points);
    let mut all = [[0.0; MOST]; MOST / 2];
    let mut index = 0;
    while index < roots.len() {
        let mut value = 1.0;
        let mut power = 0;
        while power < MOST {
            all[index][power] = value as f32;
            value *= roots[index];
            power += 1;
        }
        index += 1;
    }
    all
}

/// What each tap of a filter contributes to each point.
pub fn filter_matrix(points: usize, taps: usize) -> [[f32; MOST]; MOST] {
    let finite: Vec<f64> = [0.0].into_iter().chain(positive(points).iter().flat_map(|&p| [p, -p])).collect();
    let mut matrix = [[0.0; MOST]; MOST];
    for (row, &point) in matrix.iter_mut().zip(&finite) {
        let divisor: f64 = finite.iter().filter(|&&other| other != point).map(|other| point - other).product();
        for (tap, entry) in row[..taps].iter_mut().enumerate() {
            *entry = (point.powi(tap as i32) / divisor) as f32;
        }
    }
    matrix[points - 1][taps - 1] = 1.0;
    matrix
}
