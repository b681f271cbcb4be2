//! Convolution: picks an algorithm for each layer, and packs its weights for it.

mod cost;
mod filters;
mod finish;
mod planar;
mod product;
mod sliding;
#[cfg(test)]
mod tests;
mod vector;
mod winograd;

use std::sync::Arc;

pub use cost::Machine;
pub use filters::PackedWeights;

use self::filters::Filters;
use self::finish::Finish;
use self::planar::Planar;
use self::product::Product;
use self::sliding::Sliding;
use self::vector::MatrixVector;
use self::winograd::Winograd;
use super::{Geometry, Layer};
use crate::backend::cpu::gemm::{Arithmetic, Matrices, PANEL};
use crate::backend::cpu::kernel::Target;
use crate::backend::cpu::threads::Team;
use crate::graph::{Conv, Layout, Tensor};
use crate::{Error, Result};

/// For each element of an image that changes its layout.
const COPY_CYCLES: f32 = 3.0;

/// Ordinary sums are exact on small integers and keep infinities, so others must save so many cycles.
const LEAST_SAVING: f32 = 4000.0;

/// A convolution to prepare.
pub struct Problem<'a> {
    pub geometry: Geometry,
    pub conv: &'a Conv,
    pub weights: &'a Tensor,
    /// `[filters, kernel h, kernel w, channels / groups]`
    pub weight_layout: &'a Layout,
    /// The strides of the input, as `[n, h, w, c]`, if it is not dense. Only if [`Problem::prefers_any_layout`].
    pub input_strides: Option<[isize; 4]>,
}

/// What preparing needs besides the problem.
pub struct Workshop<'a> {
    pub machine: &'a Machine,
    pub packed: &'a PackedWeights,
    pub team: &'a Team,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Algorithm {
    Depthwise,
    Grouped,
    Planar,
    MatrixVector,
    Product(Arithmetic),
    /// With so many points along height and width.
    Winograd(Arithmetic, [usize; 2]),
}

/// A layer's sizes once narrow groups have been merged, with zeros for the weights between them, to fill a panel.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    geometry: Geometry,
    groups: usize,
}

impl Sizes {
    fn new(geometry: Geometry, groups: usize) -> Self {
        let most = (PANEL / (geometry.filters / groups)).max(1);
        let merged = (1..=most).rfind(|&merged| groups.is_multiple_of(merged)).unwrap_or(1);
        Self { geometry, groups: groups / merged }
    }

    /// Of one group.
    fn channels(&self) -> usize {
        self.geometry.channels / self.groups
    }

    /// Of one group.
    fn filters(&self) -> usize {
        self.geometry.filters / self.groups
    }
}

/// What every algorithm holds.
struct Parts {
    target: Target,
    sizes: Sizes,
    weights: Arc<Matrices>,
    weights_are_cached: bool,
    finish: Finish,
    cycles: usize,
}

impl Problem<'_> {
    fn sizes(&self) -> Sizes {
        Sizes::new(self.geometry, self.conv.groups)
    }

    /// The algorithms that can compute it, with their estimated cycles.
    fn candidates(&self, machine: &Machine) -> Vec<(Algorithm, f32)> {
        let geometry = &self.geometry;
        let sizes = self.sizes();
        if self.conv.groups > 1 && self.conv.groups == geometry.channels && geometry.channels == geometry.filters {
            return vec![(Algorithm::Depthwise, Sliding::depthwise_cycles(geometry, machine))];
        }
        let mut candidates = Vec::new();
        if self.conv.groups == 1 && Planar::suits(geometry) {
            candidates.push((Algorithm::Planar, Planar::cycles(geometry, machine)));
        }
        if Sliding::suits_groups(geometry, self.conv.groups) {
            candidates.push((Algorithm::Grouped, Sliding::grouped_cycles(&sizes, self.conv.groups, machine)));
        }
        if MatrixVector::suits(self) {
            candidates.push((Algorithm::MatrixVector, 0.8 * Product::cycles(&sizes, Arithmetic::Plain, machine)));
        }
        let pace = cost::slowdown_of_groups(&sizes);
        for &arithmetic in
            machine.arithmetics.iter().filter(|it| self.input_strides.is_none() && it.suits(sizes.filters()))
        {
            candidates.push((Algorithm::Product(arithmetic), pace * Product::cycles(&sizes, arithmetic, machine)));
            candidates.extend(winograd::choices(geometry, arithmetic, machine.target.simd).map(|points| {
                (Algorithm::Winograd(arithmetic, points), pace * winograd::cycles(&sizes, arithmetic, points, machine))
            }));
        }
        candidates
    }

    /// Whether the kernel that reads any layout is quicker than a copy to channels-last and the best other one.
    pub fn prefers_any_layout(&self, machine: &Machine) -> bool {
        if !Planar::suits(&self.geometry) {
            return false;
        }
        let Geometry { batch, input, channels, .. } = self.geometry;
        let candidates = self.candidates(machine);
        let copy = (batch * input[0] * input[1] * channels) as f32 * COPY_CYCLES;
        let planar = candidates.iter().find(|(algorithm, _)| *algorithm == Algorithm::Planar);
        planar.is_some_and(|planar| candidates.iter().all(|other| planar.1 <= other.1 + copy))
    }

    pub fn prepare(&self, workshop: &Workshop<'_>) -> Result<Box<dyn Layer>> {
        // A count must not depend on rounding, as when a mask's windows are compared with zero.
        let least_saving = if self.weights.is_for_counting() { f32::INFINITY } else { LEAST_SAVING };
        let cost = |&(algorithm, cycles): &(Algorithm, f32)| {
            let unusual = matches!(
                algorithm,
                Algorithm::Winograd(..) | Algorithm::Product(Arithmetic::Paired | Arithmetic::Bf16)
            );
            if unusual { cycles + least_saving } else { cycles }
        };
        let best = self.candidates(workshop.machine).into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
        let (algorithm, cycles) = best.ok_or_else(|| error!(Internal, "no algorithm fits a convolution"))?;
        self.prepare_with(algorithm, cycles as usize, workshop)
    }

    fn prepare_with(&self, algorithm: Algorithm, cycles: usize, workshop: &Workshop<'_>) -> Result<Box<dyn Layer>> {
        let sizes = if algorithm == Algorithm::Depthwise { Sizes { groups: 1, ..self.sizes() } } else { self.sizes() };
        let filters = Filters::new(self, sizes, algorithm, workshop);
        let target = workshop.machine.target;
        let finish = || Finish::new(&self.conv.epilogue, &self.geometry);
        let weights_are_cached = workshop.machine.caches_weights;
        let parts =
            |weights| Ok::<_, Error>(Parts { target, sizes, weights, weights_are_cached, finish: finish()?, cycles });
        Ok(match algorithm {
            Algorithm::MatrixVector => Box::new(MatrixVector::new(self, target.simd, finish()?, cycles)),
            Algorithm::Depthwise => Box::new(Sliding::depthwise(&filters, parts)?),
            Algorithm::Grouped => Box::new(Sliding::grouped(&filters, self.conv.groups, parts)?),
            Algorithm::Planar => Box::new(Planar::new(parts(Planar::pack(&filters)?)?, self.input_strides)),
            Algorithm::Product(arithmetic) => Box::new(Product::new(parts(Product::pack(&filters, arithmetic)?)?)),
            Algorithm::Winograd(arithmetic, points) => {
                Box::new(Winograd::new(parts(winograd::pack(&filters, arithmetic, points)?)?, points))
            }
        })
    }
}
