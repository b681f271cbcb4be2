//! Max pooling of codes.

use super::flip_to_unsigned;
use crate::backend::cpu::image::Geometry;
use crate::backend::cpu::kernel::{Context, Kernel};
use crate::backend::cpu::simd::{Simd, with_isa};
use crate::graph::Node;

pub struct MaxPool {
    simd: Simd,
    geometry: Geometry,
    image_offset: usize,
    flip: u8,
}

impl MaxPool {
    pub fn new(node: &Node, geometry: Geometry, simd: Simd) -> Self {
        Self { simd, geometry, image_offset: node.inputs[0].layout.offset as usize, flip: flip_to_unsigned(node.dtype) }
    }

    /// Pools the channels of a row of the output from `first` on, `N` at a time, and gives the first that is left.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the row is this thread's.
    #[inline(always)]
    unsafe fn pool<const N: usize>(&self, context: &Context<'_>, row: usize, first: usize) -> usize {
        let geometry = &self.geometry;
        let Geometry { input: [height, width], window: [vertical, horizontal], channels, .. } = *geometry;
        let end = channels - (channels - first) % N;
        let y = row % geometry.output[0];
        let image = context
            .input::<u8>(0)
            .wrapping_add(self.image_offset + row / geometry.output[0] * height * width * channels);
        let lines = geometry.taps_inside(0, y);
        for x in (0..geometry.output[1]).take_while(|_| first < end) {
            let taps = geometry.taps_inside(1, x);
            let results = context.output::<u8>().wrapping_add((row * geometry.output[1] + x) * geometry.output_pitch);
            for channel in (first..end).step_by(N) {
                let mut greatest = [0u8; N];
                for i in lines.clone() {
                    for j in taps.clone() {
                        let pixel = vertical.source(y, i) as usize * width + horizontal.source(x, j) as usize;
                        // SAFETY: the tap lies inside the image.
                        let codes = unsafe { image.add(pixel * channels + channel).cast::<[u8; N]>().read() };
                        for lane in 0..N {
                            greatest[lane] = greatest[lane].max(codes[lane] ^ self.flip);
                        }
                    }
                }
                for code in &mut greatest {
                    *code ^= self.flip;
                }
                // SAFETY: passed on to the caller.
                unsafe { results.add(channel).cast::<[u8; N]>().write(greatest) };
            }
        }
        end
    }
}

impl Kernel for MaxPool {
    fn name(&self) -> String {
        "max pool int8".into()
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let geometry = &self.geometry;
        let row_cycles = (geometry.output[1] * geometry.channels.div_ceil(16)).saturating_mul(geometry.taps());
        context.parallel_ranges(geometry.rows(), row_cycles, |rows, _| {
            with_isa!(self.simd, |_isa| for row in rows {
                // SAFETY: passed on to the caller; each row goes to one thread.
                unsafe {
                    let rest = self.pool::<64>(context, row, 0);
                    let rest = self.pool::<16>(context, row, rest);
                    self.pool::<1>(context, row, rest);
                }
            });
        });
    }
}
