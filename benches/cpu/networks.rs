//! The architectures that are timed.

use mxpred::Result;
use mxpred::graph::{Activation, Graph, PoolKind, Value};

use crate::layers::{Kernel, Net, RELU};

/// Makes a network for a batch size.
type Maker = fn(usize) -> Result<Graph>;

pub const ALL: [(&str, Maker); 11] = [
    ("resnet18", |batch| resnet(batch, [2, 2, 2, 2], None)),
    ("resnet50", |batch| resnet(batch, [3, 4, 6, 3], Some(1))),
    ("resnext50", |batch| resnet(batch, [3, 4, 6, 3], Some(32))),
    ("mobilenet_v2", mobilenet),
    ("squeezenet", squeezenet),
    ("inception_v3", inception),
    ("vgg16", vgg),
    ("lenet", lenet),
    ("transformer", transformer),
    ("matrix_1024", |batch| Net::build(&[batch * 1024, 1024], |net, x| net.dense(&x, 1024))),
    ("vector_8192", |batch| Net::build(&[batch, 8192], |net, x| net.dense(&x, 8192))),
];

/// With bottlenecks if `groups` is given.
fn resnet(batch: usize, depths: [usize; 4], groups: Option<usize>) -> Result<Graph> {
    Net::build(&[batch, 3, 224, 224], |net, x| {
        let mut x = net.pool(&net.conv(&x, 64, Kernel::padded(7, 2), RELU)?, PoolKind::Max, Kernel::padded(3, 2))?;
        for (stage, depth) in depths.into_iter().enumerate() {
            for block in 0..depth {
                let width = 64 << stage;
                let stride = if block == 0 && stage > 0 { 2 } else { 1 };
                let filters = if groups.is_some() { 4 * width } else { width };
                let same = stride == 1 && x.size(1)? == filters;
                let shortcut = if same { x.clone() } else { net.conv(&x, filters, Kernel::padded(1, stride), None)? };
                x = if let Some(groups) = groups {
                    let width = width * groups.min(2);
                    let narrow = net.conv(&x, width, Kernel::padded(1, stride), RELU)?;
                    let mixed = net.conv(&narrow, width, Kernel::padded(3, 1).grouped(groups), RELU)?;
                    net.conv(&mixed, filters, Kernel::padded(1, 1), None)?
                } else {
                    net.conv(&net.conv(&x, width, Kernel::padded(3, stride), RELU)?, width, Kernel::padded(3, 1), None)?
                };
                x = x.add(&shortcut)?.relu()?;
            }
        }
        net.dense(&net.global_average(&x)?, 1000)
    })
}

fn mobilenet(batch: usize) -> Result<Graph> {
    let relu6 = Some(Activation::Clamp { low: 0.0, high: 6.0 });
    let point = Kernel::padded(1, 1);
    // Expansion, filters, blocks and first stride.
    let stages =
        [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)];
    Net::build(&[batch, 3, 224, 224], |net, x| {
        let mut x = net.conv(&x, 32, Kernel::padded(3, 2), relu6)?;
        for (expansion, filters, blocks, stride) in stages {
            for block in 0..blocks {
                let width = expansion * x.size(1)?;
                let kernel = Kernel::padded(3, if block == 0 { stride } else { 1 }).grouped(width);
                let mixed = net.conv(&net.conv(&x, width, point, relu6)?, width, kernel, relu6)?;
                let projected = net.conv(&mixed, filters, point, None)?;
                x = if block == 0 { projected } else { projected.add(&x)? };
            }
        }
        net.dense(&net.global_average(&net.conv(&x, 1280, point, relu6)?)?, 1000)
    })
}

fn squeezenet(batch: usize) -> Result<Graph> {
    Net::build(&[batch, 3, 224, 224], |net, x| {
        let mut x = net.conv(&x, 64, Kernel::unpadded(3, 2), RELU)?;
        for widths in [&[16, 16][..], &[32, 32], &[48, 48, 64, 64]] {
            x = net.pool(&x, PoolKind::Max, Kernel::unpadded(3, 2))?;
            for &width in widths {
                let narrow = net.conv(&x, width, Kernel::padded(1, 1), RELU)?;
                let expand = |size| net.conv(&narrow, 4 * width, Kernel::padded(size, 1), RELU);
                x = Value::concat(&[expand(1)?, expand(3)?], 1)?;
            }
        }
        net.global_average(&net.conv(&x, 1000, Kernel::padded(1, 1), RELU)?)
    })
}

fn inception(batch: usize) -> Result<Graph> {
    let [point, three, five] = [1, 3, 5].map(|size| Kernel::padded(size, 1));
    let halve = Kernel::unpadded(3, 2);
    let wide = Kernel::oblong(1, 7);
    let tall = Kernel::oblong(7, 1);
    let valid = Kernel::unpadded(3, 1);
    Net::build(&[batch, 3, 299, 299], |net, x| {
        let path = |x: &Value, layers: &[(usize, Kernel)]| {
            layers.iter().try_fold(x.clone(), |x, &(filters, kernel)| net.conv(&x, filters, kernel, RELU))
        };
        let blurred = |x: &Value, filters| {
            path(&net.pool(x, PoolKind::Average { count_padding: true }, three)?, &[(filters, point)])
        };
        let shrunk = |x: &Value| net.pool(x, PoolKind::Max, halve);
        let x = shrunk(&path(&x, &[(32, halve), (32, valid), (64, three)])?)?;
        let mut x = shrunk(&path(&x, &[(80, point), (192, valid)])?)?;
        for pooled in [32, 64, 64] {
            let near = path(&x, &[(48, point), (64, five)])?;
            let far = path(&x, &[(64, point), (96, three), (96, three)])?;
            x = Value::concat(&[path(&x, &[(64, point)])?, near, far, blurred(&x, pooled)?], 1)?;
        }
        let far = path(&x, &[(64, point), (96, three), (96, halve)])?;
        x = Value::concat(&[path(&x, &[(384, halve)])?, far, shrunk(&x)?], 1)?;
        for width in [128, 160, 160, 192] {
            let near = path(&x, &[(width, point), (width, wide), (192, tall)])?;
            let far = path(&x, &[(width, point), (width, tall), (width, wide), (width, tall), (192, wide)])?;
            x = Value::concat(&[path(&x, &[(192, point)])?, near, far, blurred(&x, 192)?], 1)?;
        }
        let far = path(&x, &[(192, point), (192, wide), (192, tall), (192, halve)])?;
        x = Value::concat(&[path(&x, &[(192, point), (320, halve)])?, far, shrunk(&x)?], 1)?;
        let fork = |x: Value| {
            Value::concat(&[path(&x, &[(384, Kernel::oblong(1, 3))])?, path(&x, &[(384, Kernel::oblong(3, 1))])?], 1)
        };
        for _ in 0..2 {
            let near = fork(path(&x, &[(384, point)])?)?;
            let far = fork(path(&x, &[(448, point), (384, three)])?)?;
            x = Value::concat(&[path(&x, &[(320, point)])?, near, far, blurred(&x, 192)?], 1)?;
        }
        net.dense(&net.global_average(&x)?, 1000)
    })
}

fn vgg(batch: usize) -> Result<Graph> {
    Net::build(&[batch, 3, 224, 224], |net, mut x| {
        for (filters, layers) in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)] {
            x = (0..layers).try_fold(x, |x, _| net.conv(&x, filters, Kernel::padded(3, 1), RELU))?;
            x = net.pool(&x, PoolKind::Max, Kernel::unpadded(2, 2))?;
        }
        net.dense(&net.dense(&net.dense(&x.merge_axes(1..4)?, 4096)?.relu()?, 4096)?.relu()?, 1000)
    })
}

fn lenet(batch: usize) -> Result<Graph> {
    Net::build(&[batch, 1, 28, 28], |net, mut x| {
        for filters in [20, 50] {
            x =
                net.pool(&net.conv(&x, filters, Kernel::unpadded(5, 1), RELU)?, PoolKind::Max, Kernel::unpadded(2, 2))?;
        }
        net.dense(&net.dense(&x.merge_axes(1..4)?, 128)?.relu()?, 10)
    })
}

/// Six encoder layers over 128 tokens, 384 wide.
fn transformer(batch: usize) -> Result<Graph> {
    Net::build(&[batch, 128, 384], |net, mut x| {
        let normalized = |x: Value| x.normalize(&[2], 1e-5, true, None, None);
        for _ in 0..6 {
            let heads = || net.dense(&x, 384)?.reshape(&[batch, 128, 12, 32])?.swap_axes(1, 2);
            let shares = heads()?.matmul(&heads()?.transposed()?)?.mul(32f64.sqrt().recip())?.softmax(3, false)?;
            let mixed = shares.matmul(&heads()?)?.swap_axes(1, 2)?.merge_axes(2..4)?;
            x = normalized(net.dense(&mixed, 384)?.add(&x)?)?;
            x = normalized(net.dense(&net.dense(&x, 1536)?.activate(Activation::Gelu)?, 384)?.add(&x)?)?;
        }
        Ok(x)
    })
}
