"""Variations of the layers of networks: convolution to detection."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from draw import FLOATS, Draw, Symbol, each, variation

WIDE = ("float32", "float32", "float32", "float64")


def windows(d: Draw, rank: int) -> dict[str, Any]:
    sizes = {"stride": (1, 2), "dilate": (1, 2), "pad": (0, 2)}
    return {"kernel": d.integers(rank, 1, 3), **d.some(**{key: d.integers(rank, *ends) for key, ends in sizes.items()})}


@each("Convolution Convolution_v1 Deconvolution")
def convolution(d: Draw, op: Any) -> Symbol:
    rank, groups = 2 if op.__name__ == "Convolution_v1" else d.integer(1, 3), d.integer(1, 2)
    attributes = windows(d, rank) | d.some(no_bias=d.flag())
    if op.__name__ == "Deconvolution":
        # MXNet is wrong where both stride and dilation exceed 1.
        attributes.pop(d.pick("stride", "dilate"), None)
        attributes |= {"adj": tuple(d.integer(0, step - 1) for step in attributes.get("stride", ()))}
        attributes |= d.pick({}, {}, {"target_shape": d.integers(rank, 2, 5)})
    data = d.data((d.integer(1, 2), groups * d.integer(1, 2), *d.integers(rank, 5, 6)), d.pick(*WIDE))
    return op(data, num_filter=groups * d.integer(1, 2), num_group=groups, **attributes)


@each("Pooling Pooling_v1")
def pooling(d: Draw, op: Any) -> Symbol:
    legacy = op.__name__ == "Pooling_v1"
    rank = 2 if legacy else d.integer(1, 3)
    kernel, kind = d.integers(rank, 1, 3), d.pick("max", "avg", "sum", "avg" if legacy else "lp")
    attributes = d.some(
        stride=tuple(d.integer(1, size if legacy else 3) for size in kernel),
        pad=tuple(d.integer(0, size - 1) for size in kernel),
        pooling_convention=d.pick("valid", "full", "full" if legacy else "same"),
        global_pool=d.pick(False, False, True),
    )
    if not legacy:
        spatial = "DHW"[3 - rank :]
        attributes |= d.some(count_include_pad=d.flag(), layout=d.pick(f"NC{spatial}", f"N{spatial}C"))
        attributes |= {"p_value": d.integer(1, 3)} if kind == "lp" else {}
    return op(d.data((1, *d.integers(rank + 1, 2, 6)), d.pick(*FLOATS)), kernel=kernel, pool_type=kind, **attributes)


@each("im2col col2im")
def columns(d: Draw, op: Any) -> Symbol:
    rank = d.integer(1, 3)
    attributes, sizes = windows(d, rank), d.integers(rank, 5, 6)
    if op.__name__ == "im2col":
        return op(d.data((d.integer(1, 2), 2, *sizes)), **attributes)
    _, (shape,), _ = mx.sym.im2col(mx.sym.var("x"), **attributes).infer_shape(x=(1, 2, *sizes))
    return op(d.data(shape), output_size=sizes, **attributes)


@each("FullyConnected")
def dense(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(), d.pick(*WIDE)), num_hidden=3, **d.some(no_bias=d.flag(), flatten=d.flag()))


@each("Activation")
def activation(d: Draw, op: Any) -> Symbol:
    kind = d.pick("relu", "sigmoid", "softrelu", "softsign", "tanh")
    return op(d.data(d.shape(), d.pick(*FLOATS), *d.pick((-2, 2), (-100, 100))), act_type=kind)


@each("LeakyReLU")
def leaky(d: Draw, op: Any) -> Symbol:
    shape, kind = d.shape(), d.pick("elu", "gelu", "leaky", "prelu", "rrelu", "selu")
    slopes = [d.data(d.pick((1,), shape[1:2] or shape, shape))] if kind == "prelu" else []
    return op(d.data(shape), *slopes, act_type=kind, **d.some(slope=0.6, lower_bound=0.2, upper_bound=0.5))[0]


@each("BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm _contrib_BatchNormWithReLU")
def batch_norm(d: Draw, op: Any) -> Symbol:
    shape = d.shape(2, 5) if op.__name__ == "BatchNorm" else d.integers(d.pick(2, 4), 1, 3)
    attributes = d.some(eps=0.1, fix_gamma=d.flag(), use_global_stats=d.flag())
    if op.__name__ == "BatchNorm":
        attributes |= d.some(axis=d.axis(len(shape)), output_mean_var=d.flag())
    return op(d.data(shape), **attributes, **({"key": "k"} if op.__name__ == "SyncBatchNorm" else {}))


@each("LayerNorm GroupNorm InstanceNorm L2Normalization")
def normalization(d: Draw, op: Any) -> Symbol:
    shape = (d.integer(1, 2), 4, *d.shape(1, 2))
    attributes: dict[str, Any] = {
        "LayerNorm": d.some(axis=d.axis(len(shape)), output_mean_var=d.flag()),
        "GroupNorm": d.some(num_groups=d.pick(1, 2, 4), output_mean_var=d.flag()),
        "L2Normalization": d.some(mode=d.pick("channel", "instance", "spatial")),
    }
    return op(d.data(shape, d.pick(*WIDE)), **attributes.get(op.__name__, {}), **d.some(eps=0.1))


@each("LRN")
def lrn(d: Draw, op: Any) -> Symbol:
    return op(d.data((1, *d.integers(3, 1, 5))), nsize=d.pick(1, 3, 5), **d.some(alpha=0.5, beta=0.6, knorm=1.5))


@each("softmax log_softmax softmin")
def softmax(d: Draw, op: Any) -> Symbol:
    shape = d.integers(d.integer(1, 4), 2, 3)
    axis, data = d.axis(len(shape)), d.data(shape, d.pick(*FLOATS))
    attributes = {"axis": axis, **d.some(temperature=2.5, dtype=d.pick(*FLOATS))}
    if op.__name__ == "softmax" and d.flag():
        lengths = d.whole(np.delete(shape, axis).tolist() or [1], 0, shape[axis], "int32")
        return op(data, lengths, use_length=True, **attributes)
    return op(data, **attributes)


@each(
    "SoftmaxOutput SoftmaxActivation LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput SVMOutput "
    "MakeLoss Dropout"
)
def head(d: Draw, op: Any) -> Symbol:
    attributes: dict[str, Any] = {
        "SoftmaxOutput": d.some(multi_output=d.flag(), preserve_shape=d.flag(), use_ignore=True),
        "SoftmaxActivation": d.some(mode=d.pick("channel", "instance")),
        "Dropout": d.some(p=0.3, axes=(0,)),
    }
    # With oneDNN, MXNet's SoftmaxOutput departs from its own documentation for four axes.
    return op(d.data(d.shape(2, 3 if op.__name__ == "SoftmaxOutput" else 4)), **attributes.get(op.__name__, {}))


@each("IdentityAttachKLSparseReg")
def sparse_regulariser(d: Draw, op: Any) -> Symbol:
    return op(d.data(d.shape(2, 2)))


@each("softmax_cross_entropy")
def cross_entropy(d: Draw, op: Any) -> Symbol:
    return op(d.data((3, 4), low=-20, high=20), d.whole((3,), 0, 3))


@each("CTCLoss")
def ctc_loss(d: Draw, op: Any) -> Symbol:
    steps, last = d.integer(2, 7), d.flag()
    labels = d.numbers.randint(0, 3, (2, 3)) + (0 if last else 1)
    labels[1, d.integer(0, 3) :] = -1 if last else 0
    inputs = {"data": d.data((steps, 2, 4)), "label": d.given(labels, d.pick("float32", "int32"))}
    if d.flag():
        inputs |= {"data_lengths": d.whole((2,), 1, steps), "use_data_lengths": True}
    if d.flag():
        lengths = [d.integer(1, 3), int((labels[1] != (-1 if last else 0)).sum())]
        inputs |= {"label_lengths": d.given(lengths), "use_label_lengths": True}
    return op(**inputs, blank_label="last" if last else "first")


@each("RNN")
def rnn(d: Draw, op: Any) -> Symbol:
    mode = d.pick("lstm", "gru", "rnn_relu", "rnn_tanh")
    attributes = d.some(bidirectional=d.flag(), state_outputs=d.flag(), p=0.5)
    attributes |= {"projection_size": 2} if mode == "lstm" and d.flag() else {}
    return op(d.data(d.integers(3, 1, 3)), mode=mode, state_size=d.integer(1, 3), num_layers=d.pick(1, 2), **attributes)


@variation
def unrolled_cell(d: Draw) -> Symbol:
    """Initial states have a batch size of 0, which only later layers settle."""
    cell = d.pick(mx.rnn.LSTMCell, mx.rnn.GRUCell, mx.rnn.RNNCell)(2, prefix="a_")
    wrapped = [
        cell,
        mx.rnn.BidirectionalCell(cell, mx.rnn.GRUCell(2, prefix="b_")),
        mx.rnn.ZoneoutCell(cell, 0.3, 0.3),
        mx.rnn.ResidualCell(cell),
        mx.rnn.FusedRNNCell(2, mode=d.pick("lstm", "gru"), bidirectional=d.flag()),
    ]
    return d.pick(*wrapped).unroll(2, d.data((3, 2, 2)), merge_outputs=True)[0]


@variation
def unrolled_convolutional_cell(d: Draw) -> Symbol:
    cell = d.pick(mx.rnn.ConvLSTMCell, mx.rnn.ConvGRUCell, mx.rnn.ConvRNNCell)((1, 1, 2, 2), 1)
    return cell.unroll(2, d.data((2, 2, 1, 2, 2)), merge_outputs=True)[0]


@each("SequenceLast SequenceMask SequenceReverse")
def sequence(d: Draw, op: Any) -> Symbol:
    shape, axis = d.shape(2, 4), 0 if op.__name__ == "SequenceReverse" else d.integer(0, 1)
    attributes = {"axis": axis, **(d.some(value=-3) if op.__name__ == "SequenceMask" else {})}
    data = d.data(shape, d.pick(*FLOATS, "int32"))
    if d.flag():
        return op(data, **attributes)
    lengths = d.whole((shape[1 - axis],), 1, shape[axis], d.pick("float32", "int32"))
    return op(data, lengths, use_sequence_length=True, **attributes)


@each(f"_contrib_interleaved_matmul_{kind}_{step}" for kind in ("selfatt", "encdec") for step in ("qk", "valatt"))
def attention(d: Draw, op: Any) -> Symbol:
    batch, heads, width, queries, keys = d.integers(5, 1, 3)
    inputs = {
        "selfatt_qk": [(keys, batch, 3 * heads * width)],
        "selfatt_valatt": [(keys, batch, 3 * heads * width), (batch * heads, keys, keys)],
        "encdec_qk": [(queries, batch, heads * width), (keys, batch, 2 * heads * width)],
        "encdec_valatt": [(keys, batch, 2 * heads * width), (batch * heads, queries, keys)],
    }
    return op(*map(d.data, inputs[op.__name__.removeprefix("interleaved_matmul_")]), heads=heads)


def images(d: Draw, channels: int = 2) -> Symbol:
    return d.data((2, channels, *d.integers(2, 3, 6)))


@each("UpSampling")
def upsampling(d: Draw, op: Any) -> Symbol:
    scale = d.integer(1, 3)
    if d.flag():
        weights = d.data((2, 1, 2 * scale - scale % 2, 2 * scale - scale % 2))
        return op(images(d), weights, scale=scale, sample_type="bilinear", num_filter=2, num_args=2)
    inputs = [d.data((1, 2, 2 // shrink, 4 // shrink)) for shrink in (1, 2, 1)[: d.integer(1, 3)]]
    return op(*inputs, scale=scale, sample_type="nearest", **d.some(multi_input_mode=d.pick("sum", "concat")))


@each("Crop")
def crop(d: Draw, op: Any) -> Symbol:
    attributes = d.some(offset=d.integers(2, 0, 1), center_crop=d.flag())
    return op(images(d), d.data((1, 1, 2, 1)), **attributes) if d.flag() else op(images(d), h_w=(1, 2), **attributes)


@each("_contrib_BilinearResize2D")
def bilinear_resize(d: Draw, op: Any) -> Symbol:
    mode = d.pick("size", "size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up")
    attributes = {"mode": mode, **d.some(height=d.integer(1, 7), width=d.integer(1, 7), align_corners=d.flag())}
    if mode == "odd_scale" or d.flag():
        attributes |= {"scale_height": d.pick(0.5, 1.4, 2), "scale_width": d.pick(0.7, 1, 2)}
    return op(images(d, 1), *([images(d, 1)] if mode == "like" else []), **attributes)


@each("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(d: Draw, op: Any) -> Symbol:
    return op(images(d, 1), **d.some(output_size=d.integers(d.integer(1, 2), 1, 7)))


@each("BilinearSampler GridGenerator SpatialTransformer")
def sampling(d: Draw, op: Any) -> Symbol:
    size = d.integers(2, 2, 4)
    if op.__name__ == "BilinearSampler":
        return op(images(d), d.data((2, 2, *size), low=-1.5, high=1.5))
    if op.__name__ == "SpatialTransformer":
        return op(images(d), d.data((2, 6)), target_shape=size, transform_type="affine", sampler_type="bilinear")
    if d.flag():
        return op(images(d), transform_type="warp")
    return op(d.data((2, 6)), transform_type="affine", target_shape=size)


@each("Correlation")
def correlation(d: Draw, op: Any) -> Symbol:
    shape = (d.integer(1, 2), 2, *d.integers(2, 4, 6))
    attributes = d.some(kernel_size=3, max_displacement=d.integer(0, 3), stride1=2, stride2=2, is_multiply=d.flag())
    return op(d.data(shape), d.data(shape), pad_size=d.integer(0, 3), **attributes)


@each("_contrib_DeformableConvolution _contrib_ModulatedDeformableConvolution")
def deformable(d: Draw, op: Any) -> Symbol:
    groups, deformable_groups, attributes = d.integer(1, 2), d.integer(1, 2), windows(d, 2)
    shape = (d.integer(1, 2), d.pick(2, 4), *d.integers(2, 5, 6))
    _, (output,), _ = mx.sym.Convolution(mx.sym.var("x"), num_filter=1, **attributes).infer_shape(x=shape)
    taps = deformable_groups * int(np.prod(attributes["kernel"]))
    fields = [d.data((shape[0], n * taps, *output[2:])) for n in ((2, 1) if "Modulated" in op.__name__ else (2,))]
    attributes |= {"num_group": groups, "num_deformable_group": deformable_groups, **d.some(no_bias=d.flag())}
    return op(d.data(shape), *fields, num_filter=2, **attributes)


@each("_image_crop _image_flip_left_right _image_flip_top_bottom _image_to_tensor _image_resize")
def picture(d: Draw, op: Any) -> Symbol:
    shape = (*d.pick((), (2,)), *d.integers(2, 3, 8), d.pick(1, 3))
    if op.__name__.startswith("flip"):
        # MXNet leaves the middle of an odd size unwritten.
        shape = (*shape[:-3], 2, 4, shape[-1])
    size = d.integers(d.integer(1, 2), 1, 9)
    attributes: dict[str, Any] = {
        "crop": {"x": d.integer(0, 1), "y": d.integer(0, 1), "width": 2, "height": d.integer(1, 2)},
        "resize": {"size": size, **d.some(keep_ratio=d.flag(), interp=d.integer(0, 4))},
    }
    return op(d.whole(shape, 0, 255, d.pick("uint8", "float32")), **attributes.get(op.__name__, {}))


@each("_image_normalize")
def normalize(d: Draw, op: Any) -> Symbol:
    channels = d.pick(1, 3)
    attributes = d.some(mean=(0.5, 1, -2)[: d.pick(1, channels)], std=(0.5, 2, 3)[: d.pick(1, channels)])
    return op(d.data((*d.pick((), (2,)), channels, 2, 3), d.pick(*FLOATS)), **attributes)


def corners(d: Draw, shape: tuple[int, ...], extent: float = 1) -> np.ndarray:
    starts = d.values((*shape, 2), -0.2, 0.5)
    return np.concatenate([starts, starts + d.values((*shape, 2), 0.1, 0.8)], -1) * extent


@each("ROIPooling _contrib_ROIAlign _contrib_RROIAlign _contrib_PSROIPooling _contrib_DeformablePSROIPooling")
def regions(d: Draw, op: Any) -> Symbol:
    name, scale, size = op.__name__, d.pick(1, 0.5, 0.25), d.integers(2, 1, 3)
    rois = np.column_stack([d.numbers.randint(0, 2, 2), corners(d, (2,), 6 / scale)])
    if name == "ROIPooling":
        return op(images(d), d.given(rois), pooled_size=size, spatial_scale=scale)
    if name == "RROIAlign":
        rois = np.column_stack([rois, d.values((2,), -180, 180)])
        return op(images(d), d.given(rois), pooled_size=size, spatial_scale=scale, **d.some(sampling_ratio=2))
    if name == "ROIAlign":
        attributes = d.some(sample_ratio=d.integer(0, 2), position_sensitive=d.flag(), aligned=d.flag())
        data = images(d, size[0] * size[1] if attributes.get("position_sensitive") else 2)
        return op(data, d.given(rois), pooled_size=size, spatial_scale=scale, **attributes)
    groups, outputs = d.integer(1, 2), d.integer(1, 2)
    inputs = [images(d, outputs * groups**2), d.given(rois)]
    attributes = {"output_dim": outputs, "group_size": groups, "pooled_size": size[0], "spatial_scale": scale}
    if name == "DeformablePSROIPooling":
        parts = d.integer(0, 2)
        attributes |= {"part_size": parts, **d.some(no_trans=d.flag(), sample_per_part=2, trans_std=0.1)}
        if not attributes.get("no_trans"):
            inputs.append(d.data((2, 2 * d.integer(1, outputs), parts or size[0], parts or size[0])))
    return op(*inputs, **attributes)


@each("_contrib_MultiBoxPrior")
def priors(d: Draw, op: Any) -> Symbol:
    attributes = d.some(sizes=(0.3, 0.8), ratios=(2, 0.5), clip=d.flag(), steps=(0.2, 0.3), offsets=(0.25, 0.75))
    return op(d.data((1, 1, *d.integers(2, 1, 3))), **attributes)


@each("_contrib_MultiBoxDetection")
def detections(d: Draw, op: Any) -> Symbol:
    batch, count = d.integer(1, 2), d.integer(1, 7)
    attributes = d.some(
        clip=d.flag(),
        threshold=0.6,
        nms_threshold=d.pick(0, 0.1, 0.3),
        force_suppress=d.flag(),
        variances=(0.2, 0.1, 0.3, 0.4),
        nms_topk=d.integer(0, 4),
        background_id=d.integer(0, 1),
    )
    scores = d.data((batch, 3, count), low=0, high=1)
    return op(scores, d.data((batch, 4 * count)), d.given(corners(d, (1, count))), **attributes)


@each("_contrib_box_nms")
def suppression(d: Draw, op: Any) -> Symbol:
    shape = (*d.integers(d.integer(0, 2), 1, 2), d.integer(1, 7))
    rows = [d.numbers.randint(-1, 2, (*shape, 1)), d.values((*shape, 1), -0.2, 1), corners(d, shape)]
    attributes = d.some(
        overlap_thresh=d.pick(0, 0.1, 0.3),
        valid_thresh=d.pick(-1, 0.3),
        topk=d.integer(-1, 4),
        id_index=0,
        background_id=d.integer(-1, 1),
        force_suppress=d.flag(),
        in_format=d.pick("corner", "center"),
        out_format=d.pick("corner", "center"),
    )
    return op(d.given(np.concatenate(rows, -1), d.pick(*WIDE)), **attributes)


@each("_contrib_box_iou")
def overlaps(d: Draw, op: Any) -> Symbol:
    boxes = [d.given(corners(d, d.shape(1, 2))) for _ in range(2)]
    return op(*boxes, **d.some(format=d.pick("corner", "center")))


@each("_contrib_box_decode")
def decoding(d: Draw, op: Any) -> Symbol:
    attributes = d.some(std0=0.1, std1=0.2, std2=0.3, std3=0.4, clip=0.2, format=d.pick("corner", "center"))
    return op(d.data((2, 3, 4)), d.given(corners(d, (1, 3))), **attributes)


@each("_contrib_Proposal _contrib_MultiProposal")
def proposals(d: Draw, op: Any) -> Symbol:
    batch = 1 if op.__name__ == "Proposal" else 2
    ratios, scales = d.pick((1,), (0.5, 2)), d.pick((2,), (1, 3))
    anchors = len(ratios) * len(scales)
    scores, deltas = (
        d.data((batch, 2 * anchors, 2, 3), low=0, high=1),
        d.data((batch, 4 * anchors, 2, 3), "float32", -1, 1),
    )
    attributes = d.some(rpn_pre_nms_top_n=4, threshold=0.3, output_score=d.flag(), iou_loss=d.flag())
    sizes = {"feature_stride": 8, "rpn_min_size": 0, "rpn_post_nms_top_n": d.integer(1, 8)}
    return op(scores, deltas, d.given([[16, 24, 1]] * batch), ratios=ratios, scales=scales, **sizes, **attributes)
