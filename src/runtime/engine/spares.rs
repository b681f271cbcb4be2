//! The buffers that pass between the stages of a run. They only ever grow, so runs soon stop allocating.

use std::sync::Arc;

use crate::Result;
use crate::backend::Buffer;
use crate::runtime::network::Origin;

/// In use or free. They keep their order, so that like runs get the same ones and a GPU can replay its graphs.
#[derive(Default)]
pub(super) struct Spares(Vec<Option<Arc<dyn Buffer>>>);

impl Spares {
    /// The smallest free buffer that is large enough, or else the largest, which then grows.
    fn choose(&mut self, bytes: usize) -> &mut Option<Arc<dyn Buffer>> {
        let free_capacity = |slot: &Option<Arc<dyn Buffer>>| match slot {
            Some(buffer) => (Arc::strong_count(buffer) == 1).then(|| buffer.capacity()),
            None => Some(0),
        };
        let free = self.0.iter().enumerate().filter_map(|(index, slot)| Some((index, free_capacity(slot)?)));
        let best = free.min_by_key(|&(_, capacity)| (capacity < bytes, capacity.abs_diff(bytes)));
        let index = best.map_or(self.0.len(), |(index, _)| index);
        if index == self.0.len() {
            self.0.push(None);
        }
        &mut self.0[index]
    }

    pub fn filled(
        &mut self,
        origin: &Origin,
        bytes: usize,
        fill: &dyn Fn(&mut dyn Buffer) -> Result<()>,
    ) -> Result<Arc<dyn Buffer>> {
        let slot = self.choose(bytes);
        fill(origin.fit(slot, bytes)?)?;
        Ok(slot.clone().expect("it has just been fitted"))
    }

    /// With arbitrary content.
    pub fn take(&mut self, origin: &Origin, bytes: usize) -> Result<Arc<dyn Buffer>> {
        self.filled(origin, bytes, &|_| Ok(()))
    }

    pub fn holding(&mut self, origin: &Origin, content: &[u8]) -> Result<Arc<dyn Buffer>> {
        self.filled(origin, content.len(), &|buffer| buffer.write(content))
    }

    pub fn zeroed(&mut self, origin: &Origin, bytes: usize) -> Result<Arc<dyn Buffer>> {
        self.filled(origin, bytes, &|buffer| {
            buffer.host_mut()?.fill(0);
            buffer.filled()
        })
    }
}
