//! Triton's names and numbers for the element types.

use std::ffi::c_int;

use mxpred::DType;

const TYPES: [(DType, &str, c_int); 8] = [
    (DType::Bool, "TYPE_BOOL", 1),
    (DType::U8, "TYPE_UINT8", 2),
    (DType::I8, "TYPE_INT8", 6),
    (DType::I32, "TYPE_INT32", 8),
    (DType::I64, "TYPE_INT64", 9),
    (DType::F16, "TYPE_FP16", 10),
    (DType::F32, "TYPE_FP32", 11),
    (DType::F64, "TYPE_FP64", 12),
];

fn row(dtype: DType) -> (DType, &'static str, c_int) {
    TYPES.into_iter().find(|row| row.0 == dtype).expect("every type has a row")
}

pub fn name(dtype: DType) -> &'static str {
    row(dtype).1
}

pub fn number(dtype: DType) -> c_int {
    row(dtype).2
}

pub fn from_name(name: &str) -> Option<DType> {
    TYPES.into_iter().find(|row| row.1 == name).map(|row| row.0)
}

pub fn from_number(number: c_int) -> Option<DType> {
    TYPES.into_iter().find(|row| row.2 == number).map(|row| row.0)
}
