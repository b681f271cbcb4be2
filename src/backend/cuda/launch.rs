//! A kernel launch that is complete but for where its memory lies.

use std::sync::Arc;

use super::driver::{Function, Gpu, KernelNode, Order, TensorMap};
use super::kernel::Kernel;
use crate::Result;
use crate::graph::{Layout, Window};

/// A stretch of memory that gets its address when a run is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Arena,
    /// For the passing use of a launch, or of consecutive ones, that do not run beside another user.
    Scratch,
    /// [`COUNTERS`] words that are zero between launches.
    Counters,
    /// The plan's constant with this index.
    Constant(usize),
    /// The device side of a run's buffer: the inputs, then the results.
    Io(usize),
    /// Its pinned host side, or null if the run is not to copy it.
    HostIo(usize),
}

pub const COUNTERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub space: Space,
    /// In bytes. Every space starts at a multiple of 16.
    pub offset: isize,
}

impl Address {
    #[must_use]
    pub fn plus(self, bytes: isize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    pub fn is_aligned(self, bytes: usize) -> bool {
        self.offset % bytes as isize == 0
    }
}

impl From<Space> for Address {
    fn from(space: Space) -> Self {
        Self { space, offset: 0 }
    }
}

/// The bytes of a kernel's `Params`, built field by field under C's rules of alignment.
#[derive(Clone, Debug, Default)]
pub struct Params {
    bytes: Vec<u8>,
    /// Whether an `Index` has 64 bits.
    wide: bool,
    /// With their places in the bytes.
    addresses: Vec<(usize, Address)>,
    /// These are the first fields.
    tensor_maps: Vec<(TensorMap, Address)>,
    /// Whether some number was too large for its field.
    overflowed: bool,
}

impl Params {
    pub fn with_indices(wide: bool) -> Self {
        Self { wide, ..Self::default() }
    }

    /// Must come before all other fields.
    pub fn tensor_map(&mut self, map: TensorMap, address: Address) -> &mut Self {
        self.tensor_maps.push((map, address));
        self.bytes.extend([0; TensorMap::BYTES]);
        self
    }

    /// Pads to where a struct with 64-bit fields starts or ends.
    pub fn align(&mut self) -> &mut Self {
        self.pad_to(8)
    }

    fn pad_to(&mut self, alignment: usize) -> &mut Self {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
        self
    }

    pub fn value(&mut self, value: impl bytemuck::Pod) -> &mut Self {
        self.pad_to(size_of_val(&value)).bytes.extend_from_slice(bytemuck::bytes_of(&value));
        self
    }

    /// A pointer, null for `None`.
    pub fn pointer(&mut self, address: impl Into<Option<Address>>) -> &mut Self {
        let place = self.align().bytes.len();
        self.addresses.extend(address.into().map(|address| (place, address)));
        self.value(0u64)
    }

    /// Fields of 32 bits. Kernels may round these up to a tile without overflow.
    pub fn ints<T: TryInto<i32>>(&mut self, values: impl IntoIterator<Item = T>) -> &mut Self {
        for value in values {
            let value = value.try_into().ok().filter(|value| value.unsigned_abs() <= NARROW_LIMIT as u32);
            self.overflowed |= value.is_none();
            self.value(value.unwrap_or(1));
        }
        self
    }

    pub fn longs<T: TryInto<i64>>(&mut self, values: impl IntoIterator<Item = T>) -> &mut Self {
        for value in values {
            self.value(value.try_into().unwrap_or(i64::MAX));
        }
        self
    }

    pub fn indices<T: TryInto<i32> + TryInto<i64>>(&mut self, values: impl IntoIterator<Item = T>) -> &mut Self {
        if self.wide { self.longs(values) } else { self.ints(values) }
    }

    pub fn divisors(&mut self, values: impl IntoIterator<Item = usize>) -> &mut Self {
        for value in values {
            let (magic, shift) = division_by(value.clamp(1, NARROW_LIMIT) as u32);
            self.ints([value]).value(magic).value(shift);
        }
        self
    }

    pub fn extents(&mut self, values: impl IntoIterator<Item = usize>) -> &mut Self {
        if self.wide { self.longs(values) } else { self.divisors(values) }
    }

    /// A `Nest` of at least `rank` axes over layouts of one shape; the extra axes come first.
    pub fn nest(&mut self, layouts: &[Layout], rank: usize) -> &mut Self {
        let extra = rank - layouts[0].rank();
        self.extents(std::iter::repeat_n(1, extra).chain(layouts[0].shape.iter().copied()));
        for layout in layouts {
            let strides = layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
            self.indices(std::iter::repeat_n(0, extra).chain(strides));
        }
        self
    }

    pub fn window(&mut self, window: Window, extent: usize, outputs: usize) -> &mut Self {
        // Kernels mark what does not exist by coordinates far below this.
        let reach = window.span().saturating_add(outputs.saturating_mul(window.stride)).max(window.pad_before);
        self.overflowed |= window != Window::POINT && reach > 1 << 28;
        self.ints([window.size, window.stride, window.dilation, window.pad_before, extent]).divisors([outputs])
    }
}

/// The driver allows 4 kB, with the cue.
const MOST_PARAMS_BYTES: usize = 4000;

/// The most that 32-bit indices count to, with room for the threads past the end.
const NARROW_LIMIT: usize = (1 << 31) - (1 << 24);

/// Whether a nest over these layouts needs indices of 64 bits.
pub fn needs_wide_indices<'a>(layouts: impl IntoIterator<Item = &'a Layout>) -> bool {
    layouts.into_iter().any(|layout| {
        let (low, high) = layout.bounds();
        // A vector of four may reach past the last element.
        layout.len().max((high - low) as usize) > NARROW_LIMIT / 4
    })
}

/// The multiplier and shift of `Divisor` in `common.cuh`.
fn division_by(divisor: u32) -> (u32, u32) {
    let shift = divisor.next_power_of_two().trailing_zeros();
    (((((1 << shift) - u64::from(divisor)) << 32) / u64::from(divisor) + 1) as u32, shift)
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    /// For profiles.
    pub label: String,
    params: Params,
    grid: [u32; 3],
    block: [u32; 2],
    /// The blocks along y that form a cluster.
    pub cluster: usize,
    pub shared_bytes: usize,
    pub scratch_bytes: usize,
    is_joinable: bool,
}

impl Launch {
    pub fn new(kernel: Kernel, mut params: Params, grid: [usize; 3], block: [usize; 2]) -> Result<Self> {
        params.pad_to(if params.tensor_maps.is_empty() { 8 } else { 64 });
        let fits = !params.overflowed && grid[0] <= NARROW_LIMIT && grid[1].max(grid[2]) < 1 << 16;
        ensure!(
            fits && params.bytes.len() <= MOST_PARAMS_BYTES,
            LimitExceeded,
            "too large for the GPU's {} kernel",
            kernel.name
        );
        Ok(Self {
            label: kernel.name.to_owned(),
            kernel: Arc::new(kernel.taking(params.bytes.len())),
            params,
            grid: grid.map(|size| size as u32),
            block: block.map(|size| size as u32),
            cluster: 1,
            shared_bytes: 0,
            scratch_bytes: 0,
            is_joinable: false,
        })
    }

    /// A thread for each of `count` items, in blocks of 256.
    pub fn flat(kernel: Kernel, params: Params, count: usize) -> Result<Self> {
        Self::new(kernel, params, [count.div_ceil(256), 1, 1], [256, 1])
    }

    #[must_use]
    pub fn labelled(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    #[must_use]
    pub fn with_scratch(mut self, bytes: usize) -> Self {
        self.scratch_bytes = bytes;
        self
    }

    /// Lets it become a part of `joined.cu`, which has indices of 32 bits.
    #[must_use]
    pub fn joinable(mut self) -> Self {
        self.is_joinable = !self.params.wide;
        self
    }

    pub fn is_joinable(&self) -> bool {
        self.is_joinable
    }

    /// Parts are of one kind, since all get the registers of the greediest.
    pub fn can_join(parts: &[&Self]) -> bool {
        parts.iter().all(|part| part.is_joinable && part.kernel.name == parts[0].kernel.name)
            && parts.iter().map(|part| part.params.bytes.len()).sum::<usize>() <= MOST_PARAMS_BYTES
    }

    pub fn join(parts: &[&Self]) -> Result<Self> {
        let mut params = Params::default();
        for part in parts {
            let start = params.bytes.len();
            params.addresses.extend(part.params.addresses.iter().map(|&(place, address)| (start + place, address)));
            params.bytes.extend(&part.params.bytes);
        }
        let kernel = Kernel::joining(parts.iter().map(|part| &*part.kernel));
        let blocks = parts.iter().map(|part| part.grid[0] as usize).max().unwrap_or(1);
        let mut launch = Self::new(kernel, params, [blocks, parts.len(), 1], [256, 1])?;
        launch.shared_bytes = parts.iter().map(|part| part.shared_bytes).max().unwrap_or(0);
        let mut labels: Vec<&str> = parts.iter().map(|part| &*part.label).collect();
        labels.dedup();
        Ok(launch.labelled(format!("{}, {} joined", labels.join(" and "), parts.len())))
    }

    /// All the memory that it names.
    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        let mapped = self.params.tensor_maps.iter().map(|map| map.1.space);
        self.params.addresses.iter().map(|(_, address)| address.space).chain(mapped)
    }

    pub fn bind(&self, gpu: &Gpu, function: Function, order: Order, base: &dyn Fn(Space) -> u64) -> Result<KernelNode> {
        let resolve = |address: Address| base(address.space).wrapping_add_signed(address.offset as i64);
        let mut params = self.params.bytes.clone();
        for &(place, address) in &self.params.addresses {
            params[place..place + 8].copy_from_slice(&resolve(address).to_ne_bytes());
        }
        for ((map, address), field) in self.params.tensor_maps.iter().zip(params.chunks_mut(TensorMap::BYTES)) {
            field.copy_from_slice(&map.encode(gpu, resolve(*address))?);
        }
        let cluster = self.cluster as u32;
        let shared_bytes = self.shared_bytes as u32;
        Ok(KernelNode { function, grid: self.grid, block: self.block, cluster, shared_bytes, params, order, times: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_by_multiplication_is_exact() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 1..20_000 {
            let divisor = if round < 2000 { round } else { rng.u32(1..NARROW_LIMIT as u32) >> rng.u32(..20) | 1 };
            let (magic, shift) = division_by(divisor);
            let top = i32::MAX as u32;
            for n in [0, divisor - 1, divisor, rng.u32(..top), top / divisor * divisor - 1, top] {
                let high = ((u64::from(n) * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }

    #[test]
    fn a_number_too_large_for_its_field_is_an_error() {
        let mut params = Params::default();
        params.ints([1usize << 31]);
        assert_eq!(Launch::flat(Kernel::new("map"), params, 1).unwrap_err().code(), crate::ErrorCode::LimitExceeded);
    }
}
