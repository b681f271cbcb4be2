//! Convolution: picks an algorithm for each layer, and packs its weights for it.

mod arithmetics;
mod core;
mod cost;
mod epilogue;
mod filters;
mod im2col;
mod per_tap;
mod planar;
mod sliding;
#[cfg(test)]
mod tests;
mod vector;
mod winograd;

use std::sync::Arc;

pub use arithmetics::Arithmetics;
pub use cost::CostModel;
pub use epilogue::Rescaling;
pub use filters::PackedWeights;

use self::epilogue::FusedEpilogue;
use self::filters::Filters;
use self::im2col::Im2col;
use self::per_tap::PerTap;
use self::planar::Planar;
use self::sliding::Sliding;
use self::vector::MatrixVector;
use self::winograd::Winograd;
use super::{Geometry, Layer};
use crate::backend::cpu::accuracy::Permitted;
use crate::backend::cpu::gemm::{Arithmetic, PANEL, PackedMatrices};
use crate::backend::cpu::kernel::Target;
use crate::backend::cpu::threads::Team;
use crate::graph::{Conv, Layout, Tensor};
use crate::{Error, Result};

/// Plain sums are exact on small integers and keep infinities, so another algorithm must save this many cycles.
const LEAST_SAVING: f32 = 4000.0;
/// Packing a layer's weights once more takes time and memory, so a new shape keeps an algorithm that another plan uses
/// unless that is expected to be this much slower.
const TOLERATED_SLOWDOWN: f32 = 1.25;

/// Below this range a layer's weights would be subnormal in float16, and above it their products are likely to overflow.
const FLOAT16_WEIGHTS: std::ops::Range<f32> = 1e-3..1e3;

/// A convolution to prepare.
pub struct Problem<'a> {
    pub geometry: Geometry,
    pub conv: &'a Conv,
    pub weights: &'a Tensor,
    /// `[filters, kernel h, kernel w, channels / groups]`
    pub weight_layout: &'a Layout,
    /// The strides of the input, as `[n, h, w, c]`, if it is not dense. Only if [`Problem::prefers_any_layout`].
    pub input_strides: Option<[isize; 4]>,
    /// What follows the convolution's own epilogue, which then has no slopes.
    pub rescaling: Option<Rescaling>,
}

/// What all convolutions of a graph are prepared with.
pub struct Compiler<'a> {
    pub costs: &'a CostModel,
    /// For each node of the graph.
    pub permitted: &'a [Permitted],
    pub packed: &'a PackedWeights,
    pub team: &'a Team,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Algorithm {
    Depthwise,
    Grouped,
    Planar,
    MatrixVector,
    Im2col(Arithmetic),
    PerTap(Arithmetic),
    /// With the number of interpolation points along height and width.
    Winograd(Arithmetic, [usize; 2]),
}

impl Algorithm {
    fn arithmetic(self) -> Arithmetic {
        match self {
            Self::Im2col(arithmetic) | Self::PerTap(arithmetic) | Self::Winograd(arithmetic, _) => arithmetic,
            Self::Depthwise | Self::Grouped | Self::Planar | Self::MatrixVector => Arithmetic::Plain,
        }
    }

    fn is_permitted(self, permitted: Permitted) -> bool {
        (permitted.winograd || !matches!(self, Self::Winograd(..)))
            && (permitted.paired || self.arithmetic() != Arithmetic::Paired)
    }

    /// Whether each result is an ordinary float32 sum of its own products.
    fn is_plain(self) -> bool {
        self.is_permitted(Permitted::NONE) && self.arithmetic() == Arithmetic::Plain
    }
}

/// A layer's sizes once narrow groups have been merged, with zeros for the weights between them, to fill a panel.
#[derive(Clone, Copy, Debug)]
struct ConvDims {
    geometry: Geometry,
    groups: usize,
}

impl ConvDims {
    fn new(geometry: Geometry, groups: usize) -> Self {
        let most = (PANEL / (geometry.filters / groups)).max(1);
        let merged = (1..=most).rfind(|&merged| groups.is_multiple_of(merged)).unwrap_or(1);
        Self { geometry, groups: groups / merged }
    }

    /// The input channels of one group.
    fn channels(&self) -> usize {
        self.geometry.channels / self.groups
    }

    /// The filters of one group.
    fn filters(&self) -> usize {
        self.geometry.filters / self.groups
    }

    fn filter_bytes(&self) -> usize {
        4 * self.geometry.taps() * self.channels() * self.geometry.filters
    }
}

/// A layer with its weights packed: what the kernels of all algorithms hold.
struct PackedConv {
    target: Target,
    dims: ConvDims,
    weights: Arc<PackedMatrices>,
    weights_are_cached: bool,
    /// Keeps the algorithm on record in [`PackedWeights::in_use`].
    _in_use: Arc<()>,
    epilogue: FusedEpilogue,
    cycles: usize,
}

impl Problem<'_> {
    fn dims(&self) -> ConvDims {
        ConvDims::new(self.geometry, self.conv.groups)
    }

    /// The algorithms that can compute it, with their estimated cycles.
    fn candidates(&self, costs: &CostModel) -> Vec<(Algorithm, f32)> {
        let geometry = &self.geometry;
        let dims = self.dims();
        if self.conv.groups > 1 && self.conv.groups == geometry.channels && geometry.channels == geometry.filters {
            return vec![(Algorithm::Depthwise, Sliding::depthwise_cycles(geometry, costs))];
        }
        let mut candidates = Vec::new();
        if self.conv.groups == 1 && Planar::suits(geometry) {
            candidates.push((Algorithm::Planar, Planar::cycles(geometry, costs)));
        }
        if Sliding::suits_groups(geometry, self.conv.groups) {
            candidates.push((Algorithm::Grouped, Sliding::grouped_cycles(&dims, self.conv.groups, costs)));
        }
        if MatrixVector::suits(self) {
            candidates.push((
                Algorithm::MatrixVector,
                cost::MATRIX_VECTOR_SHARE * Im2col::cycles(&dims, Arithmetic::Plain, costs),
            ));
        }
        let pace = cost::slowdown_of_groups(&dims);
        for &arithmetic in
            costs.arithmetics.usable.iter().filter(|it| self.input_strides.is_none() && it.suits(dims.filters()))
        {
            candidates.push((Algorithm::Im2col(arithmetic), pace * Im2col::cycles(&dims, arithmetic, costs)));
            if PerTap::suits(&dims) {
                candidates.push((Algorithm::PerTap(arithmetic), pace * PerTap::cycles(&dims, arithmetic, costs)));
            }
            candidates.extend(winograd::choices(geometry, arithmetic, costs.target.simd).map(|points| {
                (Algorithm::Winograd(arithmetic, points), pace * winograd::cycles(&dims, arithmetic, points, costs))
            }));
        }
        candidates
    }

    pub fn least_cycles(&self, costs: &CostModel) -> f32 {
        self.candidates(costs).into_iter().map(|(_, cycles)| cycles).fold(f32::INFINITY, f32::min)
    }

    /// Whether the kernel that reads any layout is quicker than a copy to channels-last and the best other one.
    pub fn prefers_any_layout(&self, costs: &CostModel) -> bool {
        if !Planar::suits(&self.geometry) {
            return false;
        }
        let Geometry { batch, input, channels, .. } = self.geometry;
        let candidates = self.candidates(costs);
        let copy = (batch * input[0] * input[1] * channels) as f32 * cost::COPY_CYCLES;
        let planar = candidates.iter().find(|(algorithm, _)| *algorithm == Algorithm::Planar);
        planar.is_some_and(|planar| candidates.iter().all(|other| planar.1 <= other.1 + copy))
    }

    pub fn prepare(&self, permitted: Permitted, compiler: &Compiler<'_>) -> Result<Box<dyn Layer>> {
        let candidates = self.candidates(compiler.costs);
        let is_in_use = |algorithm| compiler.packed.in_use.holds(&(self.weights.fingerprint(), algorithm));
        let best = self.choose(candidates, permitted, compiler.costs.arithmetics.is_paired_forced, &is_in_use);
        let (algorithm, cycles) = best.ok_or_else(|| error!(Internal, "no algorithm fits a convolution"))?;
        self.prepare_with(algorithm, cycles as usize, compiler)
    }

    /// The quickest candidate that is accurate enough for the layer's readers and for its weights.
    fn choose(
        &self,
        candidates: Vec<(Algorithm, f32)>,
        permitted: Permitted,
        is_paired_forced: bool,
        is_in_use: &dyn Fn(Algorithm) -> bool,
    ) -> Option<(Algorithm, f32)> {
        let has_rivals = candidates.len() > 1;
        // Where none is in use, all candidates pay it.
        let price_of_packing = cost::price_of_second_packing(&self.dims());
        let rank = |&(algorithm, cycles): &(Algorithm, f32)| {
            let is_packed = has_rivals && is_in_use(algorithm);
            let cycles = if is_packed { cycles / TOLERATED_SLOWDOWN } else { cycles + price_of_packing };
            let is_passed_over = is_paired_forced && algorithm.arithmetic() != Arithmetic::Paired;
            let handicap = if algorithm.is_plain() { 0.0 } else { LEAST_SAVING };
            (is_passed_over, (cycles + handicap) as u64)
        };
        let mut candidates: Vec<_> = candidates.into_iter().filter(|(it, _)| it.is_permitted(permitted)).collect();
        // The weights are only looked at if a fast algorithm would win.
        while let Some(best) = (0..candidates.len()).min_by_key(|&index| rank(&candidates[index])) {
            let (algorithm, cycles) = candidates.remove(best);
            if self.weights_allow(algorithm) {
                return Some((algorithm, cycles));
            }
        }
        None
    }

    fn weights_allow(&self, algorithm: Algorithm) -> bool {
        // A count must not depend on rounding, as when a mask's windows are compared with zero.
        algorithm.is_plain()
            || !self.weights.is_for_counting()
                && (algorithm.arithmetic() != Arithmetic::F16 || self.fits_float16())
                && (algorithm.is_permitted(Permitted::NONE) || !self.weights.keeps_small_values())
    }

    /// Whether the greatest weight lies well within the range of float16, whatever scale is folded into it.
    fn fits_float16(&self) -> bool {
        let scale = self.conv.epilogue.scale.as_ref().map_or(1.0, Tensor::greatest_magnitude);
        FLOAT16_WEIGHTS.contains(&(scale * self.weights.greatest_magnitude()))
    }

    fn prepare_with(&self, algorithm: Algorithm, cycles: usize, compiler: &Compiler<'_>) -> Result<Box<dyn Layer>> {
        let dims = if algorithm == Algorithm::Depthwise { ConvDims { groups: 1, ..self.dims() } } else { self.dims() };
        let filters = Filters::new(self, dims, algorithm, compiler);
        let target = compiler.costs.target;
        let epilogue = || FusedEpilogue::new(&self.conv.epilogue, self.rescaling, &self.geometry);
        let weights_are_cached = compiler.costs.caches_weights;
        let conv = |weights| {
            let _in_use = compiler.packed.in_use.get_or_pack((self.weights.fingerprint(), algorithm), || Ok(()))?;
            let epilogue = epilogue()?;
            Ok::<_, Error>(PackedConv { target, dims, weights, weights_are_cached, _in_use, epilogue, cycles })
        };
        Ok(match algorithm {
            Algorithm::MatrixVector => Box::new(MatrixVector::new(self, target.simd, epilogue()?, cycles)),
            Algorithm::Depthwise => Box::new(Sliding::depthwise(&filters, conv)?),
            Algorithm::Grouped => Box::new(Sliding::grouped(&filters, self.conv.groups, conv)?),
            Algorithm::Planar => Box::new(Planar::new(conv(Planar::pack(&filters)?)?, self.input_strides)),
            Algorithm::Im2col(arithmetic) => Box::new(Im2col::new(conv(Im2col::pack(&filters, arithmetic)?)?)),
            Algorithm::PerTap(arithmetic) => Box::new(PerTap::new(conv(PerTap::pack(&filters, arithmetic)?)?)),
            Algorithm::Winograd(arithmetic, points) => {
                Box::new(Winograd::new(conv(winograd::pack(&filters, arithmetic, points)?)?, points))
            }
        })
    }
}
