//! The domain `com.microsoft`: what ONNX Runtime's optimisers and model builder write. Its CPU provider defines them.

pub mod attention;
pub mod decoding;
pub mod fused;
pub mod normalize;
