//! What MXNet calls an operator's inputs, and the order in which it takes arguments by position.

use super::attributes::Attributes;
use super::operators::Operator;
use crate::Result;

/// Stands for any number of inputs.
const MANY: &str = "*";

/// The names of the inputs, and the operators that have them. Any other numbers them, or has `lhs` and `rhs`.
const INPUTS: [(&str, &str); 30] = [
    (
        "data",
        "Dropout GridGenerator L2Normalization LRN MakeLoss Pad Pooling Pooling_v1 SliceChannel SwapAxis _split_v2 \
         _contrib_MultiBoxPrior _image_normalize _image_to_tensor col2im im2col depth_to_space space_to_depth diag \
         log_softmax softmin moments repeat reverse squeeze tile",
    ),
    ("data1 data2", "Correlation"),
    ("data loc", "SpatialTransformer"),
    ("data rois trans", "_contrib_DeformablePSROIPooling"),
    ("A B C", "_linalg_gemm"),
    ("data weight bias", "FullyConnected Convolution Deconvolution"),
    ("data weight", "Embedding"),
    ("data gamma beta moving_mean moving_var", "BatchNorm _contrib_BatchNormWithReLU"),
    ("data gamma beta", "LayerNorm GroupNorm InstanceNorm"),
    ("data gamma", "LeakyReLU"),
    ("data offset weight bias", "_contrib_DeformableConvolution"),
    ("data offset mask weight bias", "_contrib_ModulatedDeformableConvolution"),
    ("data parameters state state_cell sequence_length", "RNN"),
    ("data sequence_length", "SequenceLast SequenceMask SequenceReverse"),
    ("data label", "SoftmaxOutput SVMOutput LinearRegressionOutput LogisticRegressionOutput softmax_cross_entropy"),
    ("data label data_lengths label_lengths", "CTCLoss"),
    ("data length", "softmax"),
    ("data rois", "ROIPooling _contrib_ROIAlign _contrib_RROIAlign _contrib_PSROIPooling"),
    ("data grid", "BilinearSampler"),
    ("data like", "_contrib_BilinearResize2D"),
    ("data shape_like", "slice_like"),
    ("data index", "pick"),
    ("data indices", "gather_nd scatter_nd"),
    ("a indices", "take batch_take"),
    ("indices", "one_hot"),
    ("condition x y", "where _npi_where"),
    ("cls_prob loc_pred anchor", "_contrib_MultiBoxDetection"),
    ("cls_prob bbox_pred im_info", "_contrib_Proposal _contrib_MultiProposal"),
    (
        "lhs rhs",
        "_mod _power _maximum _minimum _hypot _equal _not_equal _greater _greater_equal _lesser _lesser_equal \
         _logical_and _logical_or _logical_xor reshape_like _slice_assign dot batch_dot _contrib_box_iou",
    ),
    (MANY, "Concat _rnn_param_concat stack add_n UpSampling Crop khatri_rao amp_multicast"),
];

/// MXNet's order of attributes, where that is not the order of the operator's row.
const ATTRIBUTE_ORDERS: [(&str, &str); 9] = [
    ("num_args dim", "Concat _rnn_param_concat"),
    ("shape ctx dtype", "_zeros _ones"),
    ("shape ctx dtype value", "_full"),
    ("start stop step repeat infer_range ctx dtype", "_arange"),
    ("N M k ctx dtype", "_eye"),
    ("kernel stride dilate pad num_filter num_group workspace no_bias cudnn_tune cudnn_off layout", "Convolution"),
    ("kernel stride dilate pad adj target_shape num_filter num_group workspace no_bias", "Deconvolution"),
    ("kernel pool_type global_pool cudnn_off pooling_convention stride pad p_value count_include_pad", "Pooling"),
    ("state_size num_layers bidirectional mode p state_outputs projection_size", "RNN"),
];

fn look_up(table: &[(&'static str, &str)], operator: &Operator) -> Option<&'static str> {
    let has_it = |names: &str| names.split_ascii_whitespace().any(|name| name == operator.name());
    table.iter().find(|(_, names)| has_it(names)).map(|&(words, _)| words)
}

impl Operator {
    /// The first of its names.
    pub fn name(&self) -> &'static str {
        self.names().next().expect("an operator has a name")
    }

    /// What MXNet calls one of its `count` inputs.
    pub(super) fn input_name(&self, position: usize, count: usize) -> String {
        let usual = match count {
            1 => "input0",
            2 => "lhs rhs",
            _ => MANY,
        };
        match look_up(&INPUTS, self).unwrap_or(usual).split(' ').nth(position) {
            Some(name) if name != MANY => name.into(),
            _ => format!("arg{position}"),
        }
    }

    /// What ends the name of an output in MXNet's list of them, where a predictor has another name for it.
    pub(super) fn listed_output_name(&self, position: usize) -> Option<&'static str> {
        match (self.name(), position) {
            ("RNN", 1) => Some("state_output"),
            ("RNN", 2) => Some("statecell_output"),
            ("sort" | "topk" | "_contrib_box_nms", 0) => Some("output0"),
            _ => None,
        }
    }

    /// Its inputs and then its attributes, as a caller gives them by position.
    pub fn arguments(&self) -> Vec<&'static str> {
        let name = self.name();
        let is_unary = matches!(name, "broadcast_to" | "broadcast_axis");
        let inputs = match look_up(&INPUTS, self) {
            Some(MANY) => "data",
            Some(inputs) => inputs,
            None if name.starts_with("elemwise_") || name.starts_with("broadcast_") && !is_unary => "lhs rhs",
            None if self.has_no_inputs() => "",
            None => "data",
        };
        let mut arguments: Vec<&str> = inputs.split_ascii_whitespace().collect();
        match look_up(&ATTRIBUTE_ORDERS, self) {
            Some(attributes) => arguments.extend(attributes.split(' ')),
            None => arguments.extend(self.attributes()),
        }
        arguments
    }

    fn has_no_inputs(&self) -> bool {
        matches!(self.name(), "_zeros" | "_ones" | "_full" | "_arange" | "_linspace" | "_eye")
    }

    /// How many outputs it has with these attributes, where no shape is needed to tell.
    pub(super) fn output_count(&self, attributes: &Attributes) -> Result<usize> {
        Ok(match self.name() {
            "topk" if attributes.text("ret_typ") == Some("both") => 2,
            "RNN" if attributes.flag("state_outputs")? => 2 + usize::from(attributes.text("mode") == Some("lstm")),
            "moments" | "_histogram" | "_contrib_bipartite_matching" => 2,
            "_split_v2" => match attributes.get("sections", 0)? {
                0 => attributes.list::<i64>("indices")?.len(),
                sections => sections,
            },
            "_contrib_quantize" | "_contrib_quantize_v2" | "_contrib_requantize" => 3,
            name if name.starts_with("_contrib_quantized_") => 3,
            _ if attributes.flag("output_mean_var")? => 3,
            _ if attributes.flag("output_score")? => 2,
            _ => attributes.get("num_outputs", 1)?,
        })
    }

    /// Whether MXNet lists this input among the auxiliary states, which training changes without a gradient.
    pub(super) fn is_auxiliary(&self, position: usize) -> bool {
        match self.name() {
            "BatchNorm" | "_contrib_BatchNormWithReLU" => position >= 3,
            "IdentityAttachKLSparseReg" => position == 1,
            _ => false,
        }
    }
}
