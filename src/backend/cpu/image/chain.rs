//! Runs consecutive layers band by band, so that the images between them never leave the cache.
//!
//! Each image between two layers is a ring of a few rows in a thread's scratch space. A thread that goes on to the next
//! band finds there the rows that both bands need; one that starts elsewhere computes them again.

use std::ops::Range;

use super::{CACHED_IMAGE_BYTES, Geometry, Images, Layer};
use crate::backend::cpu::kernel::{Context, Kernel, Target};

/// The most layers of a chain.
const MAX_LINKS: usize = 6;
/// The most weights that stay in the cache from band to band.
const CACHED_WEIGHT_BYTES: usize = 320 << 10;
/// Pixels in a band of the last layer: enough to fill register tiles.
const BAND_PIXELS: usize = 48;

/// From so many threads on, a meeting between two small layers costs as much as one of them.
const FEWEST_MEETING_THREADS: usize = 4;
/// Such a chain is shared out by rows, which must keep the threads busy and fill register tiles.
const LEAST_BUSY_SHARE: f32 = 0.85;
const SHORTEST_BAND_ROW: usize = 12;

/// A layer of a chain, and where its residual is: the index of a step's input, and an offset in floats.
pub struct Link {
    pub layer: Box<dyn Layer>,
    pub residual: Option<(usize, usize)>,
}

struct Ring {
    /// Floats into the scratch space.
    offset: usize,
    rows: usize,
}

/// One or more layers, each reading the output of the one before. The first reads the step's first input.
pub struct Chain {
    links: Vec<Link>,
    input_offset: usize,
    band_rows: usize,
    /// For the output of each layer but the last.
    rings: Vec<Ring>,
    scratch_floats: usize,
}

fn row_floats(geometry: &Geometry) -> usize {
    geometry.output[1] * geometry.output_pitch
}

impl Chain {
    /// Whether it pays to run `next` in one chain with these layers, whose output only it reads.
    pub fn should_extend(links: &[Link], next: &dyn Layer, target: Target) -> bool {
        let last = &links[links.len() - 1].layer;
        let geometry = next.geometry();
        let weights = links.iter().map(|link| link.layer.weight_bytes()).sum::<usize>() + next.weight_bytes();
        let row_bytes = 4 * row_floats(last.geometry());
        let spares_traffic = row_bytes * last.geometry().rows() > CACHED_IMAGE_BYTES * target.threads
            && geometry.output[0] >= 4 * geometry.window[0].span()
            && geometry.pixels() >= 2 * BAND_PIXELS * target.threads
            && geometry.rows() >= 4 * target.threads;
        // A pointwise layer needs only its own thread's rows, so nothing is computed twice.
        let busy_share = geometry.rows() as f32 / geometry.rows().next_multiple_of(target.threads) as f32;
        let spares_meeting = target.threads >= FEWEST_MEETING_THREADS
            && geometry.is_pointwise()
            && busy_share >= LEAST_BUSY_SHARE
            && geometry.output[1] >= SHORTEST_BAND_ROW
            && (links.len() > 1 || !last.geometry().is_pointwise());
        links.len() < MAX_LINKS
            && last.row_step().is_some_and(|step| spares_traffic || step == 1 && spares_meeting)
            && next.reads_rings()
            && weights <= CACHED_WEIGHT_BYTES
            && row_bytes <= CACHED_IMAGE_BYTES
    }

    pub fn new(links: Vec<Link>, input_offset: usize, threads: usize) -> Self {
        let last = links[links.len() - 1].layer.geometry();
        let own_rows = last.rows().div_ceil(threads);
        let band_rows = BAND_PIXELS.div_ceil(last.output[1]).min(own_rows);
        let mut scratch_floats = links.iter().map(|link| link.layer.scratch_floats()).max().unwrap_or(0);
        let mut rings = Vec::new();
        let mut rows = band_rows;
        for pair in links.windows(2).rev() {
            let writer = &pair[0].layer;
            let window = pair[1].layer.geometry().window[0];
            let step = writer.row_step().unwrap_or(1);
            rows = ((rows - 1) * window.stride + window.span() + step - 1)
                .min(writer.geometry().output[0])
                .next_multiple_of(step);
            let offset = scratch_floats.next_multiple_of(16);
            scratch_floats = offset + rows * row_floats(writer.geometry());
            rings.insert(0, Ring { offset, rows });
        }
        Self { links, input_offset, band_rows, rings, scratch_floats }
    }

    fn geometry(&self, link: usize) -> &Geometry {
        self.links[link].layer.geometry()
    }

    /// The output rows of each layer that a band of an image needs.
    fn needs(&self, band: usize) -> [Range<usize>; MAX_LINKS] {
        let mut needs = [const { 0..0 }; MAX_LINKS];
        let last = self.rings.len();
        needs[last] = band * self.band_rows..((band + 1) * self.band_rows).min(self.geometry(last).output[0]);
        for link in (0..last).rev() {
            let rows = needs[link + 1].clone();
            let reader = self.geometry(link + 1);
            if !rows.is_empty() {
                let window = reader.window[0];
                let height = reader.input[0];
                let step = self.links[link].layer.row_step().unwrap_or(1);
                let start = window.source(rows.start, 0).clamp(0, height as isize) as usize;
                let end = (window.source(rows.end - 1, window.size - 1) + 1).max(0) as usize;
                needs[link] = start - start % step..end.next_multiple_of(step).min(height);
            }
        }
        needs
    }

    fn whole_images(&self, link: usize, context: &Context<'_>) -> Images {
        let residual = self.links[link].residual.map(|(input, at)| context.input::<f32>(input).wrapping_add(at));
        Images {
            input: context.input::<f32>(0).wrapping_add(self.input_offset),
            ring: usize::MAX,
            output: context.output(),
            writes_ring: link < self.rings.len(),
            residual: residual.unwrap_or(std::ptr::null()),
        }
    }

    /// Takes one band of an image through all layers.
    ///
    /// # Safety
    /// As for [`Kernel::run`]. The band and `scratch` are this thread's. If it `continues`, the rings hold the band
    /// before it.
    unsafe fn band(&self, context: &Context<'_>, image: usize, band: usize, continues: bool, scratch: *mut f32) {
        let needs = self.needs(band);
        let present = if continues { self.needs(band - 1) } else { [const { 0..0 }; MAX_LINKS] };
        for (index, link) in self.links.iter().enumerate() {
            let first_row = image * self.geometry(index).output[0];
            let mut y = needs[index].start.max(present[index].end);
            while y < needs[index].end {
                let mut images = self.whole_images(index, context);
                let mut end = needs[index].end;
                // Places a ring so that row `y` of this image falls where the layers look for it.
                let mut place = |link: usize| {
                    let ring = &self.rings[link];
                    let geometry = self.geometry(link);
                    let lap = y - y % ring.rows;
                    end = end.min(lap + ring.rows);
                    let before = (image * geometry.output[0] + lap) * row_floats(geometry);
                    scratch.wrapping_add(ring.offset).wrapping_sub(before)
                };
                if index < self.rings.len() {
                    images.output = place(index);
                }
                if index > 0 && self.geometry(index).is_pointwise() {
                    images.input = place(index - 1);
                } else if index > 0 {
                    let ring = &self.rings[index - 1];
                    let writer = self.geometry(index - 1);
                    let before = image * writer.output[0] * row_floats(writer);
                    images.input = scratch.wrapping_add(ring.offset).wrapping_sub(before);
                    images.ring = ring.rows;
                }
                // SAFETY: the layer before has just filled its ring with the rows that these need.
                unsafe { link.layer.rows(&images, first_row + y..first_row + end, scratch) };
                y = end;
            }
        }
    }
}

impl Kernel for Chain {
    fn name(&self) -> String {
        self.links.iter().map(|link| link.layer.name()).collect::<Vec<_>>().join(" + ")
    }

    fn scratch_bytes(&self) -> usize {
        4 * self.scratch_floats
    }

    fn shared_bytes(&self) -> usize {
        4 * self.links[0].layer.shared_floats()
    }

    fn flushes_denormals(&self) -> bool {
        true
    }

    unsafe fn run(&self, context: &Context<'_>) {
        if let [only] = &self.links[..] {
            // SAFETY: passed on to the caller.
            return unsafe { only.layer.run(&self.whole_images(0, context), context) };
        }
        let last = self.geometry(self.rings.len());
        let bands = last.output[0].div_ceil(self.band_rows);
        context.parallel(last.batch * bands, |task, scratch| {
            let continues = !scratch.needs(task) && task % bands > 0;
            // SAFETY: passed on to the caller.
            unsafe { self.band(context, task / bands, task % bands, continues, scratch.start()) };
            scratch.needs(task + 1);
        });
    }
}
