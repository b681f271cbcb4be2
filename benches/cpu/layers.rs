//! Builds networks with seeded random weights. Each layer is named by its sizes.

use std::cell::RefCell;

use mxpred::graph::{Activation, Builder, Graph, PoolKind, Tensor, Value, Window};
use mxpred::{DType, Result};

pub const RELU: Option<Activation> = Some(Activation::RELU);

pub struct Net {
    builder: Builder,
    rng: RefCell<fastrand::Rng>,
}

fn window(size: usize, stride: usize, padded: bool) -> Window {
    let padding = if padded { size / 2 } else { 0 };
    Window { size, stride, dilation: 1, pad_before: padding, pad_after: padding }
}

/// A convolution's kernel.
#[derive(Clone, Copy)]
pub struct Kernel {
    windows: [Window; 2],
    groups: usize,
}

impl Kernel {
    pub fn padded(size: usize, stride: usize) -> Self {
        Self { windows: [window(size, stride, true); 2], groups: 1 }
    }

    pub fn unpadded(size: usize, stride: usize) -> Self {
        Self { windows: [window(size, stride, false); 2], groups: 1 }
    }

    pub fn oblong(height: usize, width: usize) -> Self {
        Self { windows: [window(height, 1, true), window(width, 1, true)], groups: 1 }
    }

    pub fn grouped(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

impl Net {
    pub fn build(shape: &[usize], body: impl FnOnce(&Self, Value) -> Result<Value>) -> Result<Graph> {
        let net = Self { builder: Builder::new(), rng: RefCell::new(fastrand::Rng::with_seed(1)) };
        let output = body(&net, net.builder.input("data", DType::F32, shape, None)?)?;
        net.builder.output("output", &output)?;
        Ok(net.builder.finish())
    }

    fn weights(&self, shape: &[usize], inputs: usize) -> Result<Value> {
        let bound = (3.0 / inputs as f32).sqrt();
        let mut rng = self.rng.borrow_mut();
        self.builder.constant(Tensor::build(DType::F32, shape, |bytes| {
            bytes.elements_mut().fill_with(|| (2.0 * rng.f32() - 1.0) * bound);
            Ok(())
        })?)
    }

    pub fn conv(&self, x: &Value, filters: usize, kernel: Kernel, activation: Option<Activation>) -> Result<Value> {
        let [_, channels, rows, columns] = x.dims()?;
        let [height, width] = kernel.windows.map(|window| window.size);
        let stride = kernel.windows[0].stride;
        self.builder.enter_layer(format!("{rows}x{columns}x{channels} {height}x{width}/{stride} {filters}"));
        let shape = [filters, channels / kernel.groups, height, width];
        let sums = x.conv(&self.weights(&shape, shape[1..].iter().product())?, &kernel.windows, kernel.groups)?;
        let biased = sums.add(&self.weights(&[filters, 1, 1], 100)?)?;
        activation.map_or(Ok(biased.clone()), |activation| biased.activate(activation))
    }

    pub fn pool(&self, x: &Value, kind: PoolKind, kernel: Kernel) -> Result<Value> {
        self.builder.enter_layer(format!("pool {:?}", &x.shape()[1..]));
        x.pool(kind, &kernel.windows, &x.window_counts(&kernel.windows)?)
    }

    pub fn global_average(&self, x: &Value) -> Result<Value> {
        let pooled = self.pool(x, PoolKind::Average { count_padding: false }, Kernel::unpadded(x.size(2)?, 1))?;
        pooled.merge_axes(1..4)
    }

    pub fn dense(&self, x: &Value, units: usize) -> Result<Value> {
        let inputs = x.size(x.rank() - 1)?;
        self.builder.enter_layer(format!("{}x{inputs} dense {units}", x.len() / inputs));
        x.matmul(&self.weights(&[units, inputs], inputs)?.transposed()?)?.add(&self.weights(&[units], 100)?)
    }
}
