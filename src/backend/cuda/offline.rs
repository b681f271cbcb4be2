//! Planning and compiling for a card that is not there, which is how the kernels are checked without a GPU.

use std::collections::HashMap;
use std::sync::Arc;

use super::compiler::Compiler;
use super::driver::{Card, Order};
use super::kernel::{self, Kernel};
use super::lower::{self, Work};
use super::target::{Path, Target};
use super::{plan, workers};
use crate::Result;
use crate::backend::Precision;
use crate::graph::Graph;

/// One launch of a sketched plan.
pub struct Sketch {
    /// As in a profile.
    pub label: String,
    /// Whether it runs beside the launch before it.
    pub beside: bool,
    kernel: Arc<Kernel>,
}

impl Sketch {
    /// The text that picks its kernel's variant.
    pub fn source(&self) -> String {
        self.kernel.source()
    }
}

/// The names of the kernels in `kernels/`.
pub fn kernel_names() -> impl Iterator<Item = &'static str> {
    kernel::SOURCES.iter().filter_map(|(file, _)| file.strip_suffix(".cu"))
}

/// The launches of a graph on a large card of `generation`, and the copy of its results. Each convolution appears
/// with up to `variants` of its variants.
pub fn sketch(graph: &Graph, generation: u32, precision: Precision, variants: usize) -> Result<Vec<Sketch>> {
    let shared_bytes = match generation {
        ..80 => 64 << 10,
        90 => 227 << 10,
        _ => 99 << 10,
    };
    let name = String::new();
    let overlaps = generation >= 90;
    let card = Card { name, generation, memory_bytes: usize::MAX, multiprocessors: 132, shared_bytes, overlaps };
    let target = Target::new(card, precision, Path::Wgmma);
    let mut launches = Vec::new();
    for task in lower::lower(graph, &target)?.segments.into_iter().flat_map(|segment| segment.tasks) {
        match task.work {
            Work::Ready(launch) => launches.push((launch, task.order)),
            Work::Convolution(conv) => {
                for (variant, _) in conv.variants(&target.card).into_iter().take(variants) {
                    launches.push((conv.launch(variant, &target.card)?, task.order));
                }
            }
        }
    }
    launches.push((plan::transfer(&[], false)?, Order::After));
    let sketch = |(launch, order): (super::launch::Launch, _)| Sketch {
        label: launch.label,
        beside: order == Order::Beside,
        kernel: launch.kernel,
    };
    Ok(launches.into_iter().map(sketch).collect())
}

/// A compiled kernel.
pub struct Compiled {
    /// One of [`kernel_names`].
    pub name: &'static str,
    pub label: String,
    /// The compiler's warnings, and the assembler's report of registers and spills.
    pub report: String,
}

/// Compiles each distinct kernel among the launches.
pub fn compile(launches: &[Sketch], generation: u32) -> Result<Vec<Compiled>> {
    let compiler = Compiler::choose(generation, i32::MAX)?;
    let by_kernel: HashMap<&Kernel, &Sketch> = launches.iter().map(|launch| (&*launch.kernel, launch)).collect();
    let distinct: Vec<&Sketch> = by_kernel.into_values().collect();
    workers::map(&distinct, |launch| {
        let (_, report) = compiler.compile(&launch.kernel, &["--ptxas-options=-v"])?;
        Ok(Compiled { name: launch.kernel.name, label: launch.label.clone(), report })
    })
}
