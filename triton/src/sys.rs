//! The part of Triton's C interface for back ends that this one calls. The server provides it when it loads us.

use std::ffi::{c_char, c_int, c_void};

/// The version of that interface which these declarations follow.
pub const API_VERSION: (u32, u32) = (1, 19);
/// The one version of a model's configuration.
pub const CONFIG_VERSION: u32 = 1;

pub const ERROR_INTERNAL: c_int = 1;
pub const ERROR_NOT_FOUND: c_int = 2;
pub const ERROR_INVALID_ARGUMENT: c_int = 3;
pub const ERROR_UNAVAILABLE: c_int = 4;
pub const ERROR_UNSUPPORTED: c_int = 5;
pub const MEMORY_CPU: c_int = 0;
pub const MEMORY_GPU: c_int = 2;
pub const INSTANCE_ON_GPU: c_int = 2;
pub const LOG_ERROR: c_int = 2;
pub const RELEASE_ALL: u32 = 1;
pub const RESPONSE_IS_FINAL: u32 = 1;

macro_rules! opaque {
    ($($name:ident),*) => { $(#[repr(C)] pub struct $name([u8; 0]);)* };
}
opaque!(Backend, Failure, Input, Instance, Message, Model, Output, Request, Response);

/// Null for a success. Whoever is given a failure owns it.
pub type Status = *mut Failure;

unsafe extern "C" {
    pub fn TRITONSERVER_ErrorNew(code: c_int, message: *const c_char) -> Status;
    pub fn TRITONSERVER_ErrorMessage(failure: Status) -> *const c_char;
    pub fn TRITONSERVER_ErrorDelete(failure: Status);
    pub fn TRITONSERVER_LogMessage(level: c_int, file: *const c_char, line: c_int, message: *const c_char) -> Status;
    pub fn TRITONSERVER_MessageNewFromSerializedJson(out: *mut *mut Message, json: *const u8, len: usize) -> Status;
    pub fn TRITONSERVER_MessageSerializeToJson(message: *mut Message, json: *mut *const u8, len: *mut usize) -> Status;
    pub fn TRITONSERVER_MessageDelete(message: *mut Message) -> Status;

    pub fn TRITONBACKEND_ApiVersion(major: *mut u32, minor: *mut u32) -> Status;
    pub fn TRITONBACKEND_BackendConfig(backend: *mut Backend, out: *mut *mut Message) -> Status;

    pub fn TRITONBACKEND_ModelBackend(model: *mut Model, out: *mut *mut Backend) -> Status;
    pub fn TRITONBACKEND_ModelVersion(model: *mut Model, out: *mut u64) -> Status;
    pub fn TRITONBACKEND_ModelRepository(model: *mut Model, kind: *mut c_int, path: *mut *const c_char) -> Status;
    pub fn TRITONBACKEND_ModelConfig(model: *mut Model, version: u32, out: *mut *mut Message) -> Status;
    pub fn TRITONBACKEND_ModelAutoCompleteConfig(model: *mut Model, out: *mut bool) -> Status;
    pub fn TRITONBACKEND_ModelSetConfig(model: *mut Model, version: u32, config: *mut Message) -> Status;
    pub fn TRITONBACKEND_ModelState(model: *mut Model, out: *mut *mut c_void) -> Status;
    pub fn TRITONBACKEND_ModelSetState(model: *mut Model, state: *mut c_void) -> Status;

    pub fn TRITONBACKEND_ModelInstanceModel(instance: *mut Instance, out: *mut *mut Model) -> Status;
    pub fn TRITONBACKEND_ModelInstanceKind(instance: *mut Instance, out: *mut c_int) -> Status;
    pub fn TRITONBACKEND_ModelInstanceDeviceId(instance: *mut Instance, out: *mut i32) -> Status;
    pub fn TRITONBACKEND_ModelInstanceState(instance: *mut Instance, out: *mut *mut c_void) -> Status;
    pub fn TRITONBACKEND_ModelInstanceSetState(instance: *mut Instance, state: *mut c_void) -> Status;
    pub fn TRITONBACKEND_ModelInstanceReportStatistics(
        instance: *mut Instance,
        request: *mut Request,
        has_succeeded: bool,
        start_ns: u64,
        compute_start_ns: u64,
        compute_end_ns: u64,
        end_ns: u64,
    ) -> Status;
    pub fn TRITONBACKEND_ModelInstanceReportBatchStatistics(
        instance: *mut Instance,
        samples: u64,
        start_ns: u64,
        compute_start_ns: u64,
        compute_end_ns: u64,
        end_ns: u64,
    ) -> Status;

    pub fn TRITONBACKEND_RequestInputCount(request: *mut Request, out: *mut u32) -> Status;
    pub fn TRITONBACKEND_RequestInputByIndex(request: *mut Request, index: u32, out: *mut *mut Input) -> Status;
    pub fn TRITONBACKEND_RequestOutputCount(request: *mut Request, out: *mut u32) -> Status;
    pub fn TRITONBACKEND_RequestOutputName(request: *mut Request, index: u32, out: *mut *const c_char) -> Status;
    pub fn TRITONBACKEND_RequestRelease(request: *mut Request, flags: u32) -> Status;
    pub fn TRITONBACKEND_InputProperties(
        input: *mut Input,
        name: *mut *const c_char,
        dtype: *mut c_int,
        shape: *mut *const i64,
        rank: *mut u32,
        bytes: *mut u64,
        pieces: *mut u32,
    ) -> Status;
    pub fn TRITONBACKEND_InputBuffer(
        input: *mut Input,
        piece: u32,
        start: *mut *const u8,
        bytes: *mut u64,
        memory: *mut c_int,
        device: *mut i64,
    ) -> Status;

    pub fn TRITONBACKEND_ResponseNew(out: *mut *mut Response, request: *mut Request) -> Status;
    pub fn TRITONBACKEND_ResponseOutput(
        response: *mut Response,
        out: *mut *mut Output,
        name: *const c_char,
        dtype: c_int,
        shape: *const i64,
        rank: u32,
    ) -> Status;
    pub fn TRITONBACKEND_OutputBuffer(
        output: *mut Output,
        start: *mut *mut u8,
        bytes: u64,
        memory: *mut c_int,
        device: *mut i64,
    ) -> Status;
    pub fn TRITONBACKEND_ResponseSend(response: *mut Response, flags: u32, failure: Status) -> Status;
}
