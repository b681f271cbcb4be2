//! Tensors that a loop gathers trip by trip. They lie back to back in host memory, so a trip's plan need not know
//! how many came before.

use crate::Result;
use crate::graph::{Bytes, DType, Layout, Port};

#[derive(Default)]
pub struct TensorList {
    memory: Option<Bytes>,
    len: usize,
    /// For each streak of tensors of one shape: their count, their type's flag, their rank, and the sizes.
    description: Vec<usize>,
    last_streak: usize,
}

/// Consecutive tensors of one shape in a list.
pub(super) struct Streak {
    pub dtype: DType,
    /// Within the list's elements. The first axis counts the tensors.
    pub layout: Layout,
}

impl TensorList {
    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.len = 0;
        self.description.clear();
        self.last_streak = 0;
    }

    pub fn copy_from(&mut self, other: &Self) -> Result<()> {
        self.clear();
        self.grow(other.len)?.copy_from_slice(other.elements());
        self.description.extend_from_slice(&other.description);
        self.last_streak = other.last_streak;
        Ok(())
    }

    /// Appends a tensor, and gives the bytes to fill.
    pub fn push(&mut self, port: &Port) -> Result<&mut [u8]> {
        let flag = port.dtype.flag() as usize;
        match &mut self.description[self.last_streak..] {
            [_, known, ..] if *known != flag => bail!(RunFailed, "a sequence has tensors of different types"),
            [count, _, _, shape @ ..] if *shape == *port.shape => *count += 1,
            _ => {
                self.last_streak = self.description.len();
                self.description.extend([1, flag, port.shape.len()]);
                self.description.extend_from_slice(&port.shape);
            }
        }
        self.grow(port.byte_len())
    }

    fn grow(&mut self, more: usize) -> Result<&mut [u8]> {
        let start = self.len;
        let end = start.saturating_add(more);
        let memory = match self.memory.take() {
            Some(memory) if memory.len() >= end => memory,
            old => {
                let mut larger = Bytes::zeroed(end.max(start.saturating_mul(2)))?;
                larger[..start].copy_from_slice(old.as_ref().map_or(&[], |old| &old[..start]));
                larger
            }
        };
        self.len = end;
        Ok(&mut self.memory.insert(memory)[start..end])
    }

    pub fn elements(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[..self.len])
    }

    /// The tensors' types and shapes.
    pub fn description(&self) -> &[u8] {
        bytemuck::cast_slice(&self.description)
    }

    /// Reads a [`Self::description`].
    pub(super) fn streaks(description: &[u8]) -> Vec<Streak> {
        let words: Vec<usize> = bytemuck::pod_collect_to_vec(description);
        let mut rest = &words[..];
        let mut streaks = Vec::new();
        let mut offset = 0;
        while let [count, flag, rank, more @ ..] = rest {
            let layout = Layout { offset, ..Layout::dense(&[&[*count], &more[..*rank]].concat()) };
            offset += layout.len() as isize;
            streaks.push(Streak { dtype: DType::ALL[*flag], layout });
            rest = &more[*rank..];
        }
        streaks
    }
}
