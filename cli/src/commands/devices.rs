//! `mxpred devices`.

use anyhow::Result;
use mxpred::runtime::{available_isas, available_threads, gpus};
use serde_json::json;

use crate::report::{Reporter, megabytes};

pub fn main(reporter: Reporter) -> Result<()> {
    let threads = available_threads();
    let isas: Vec<String> = available_isas().iter().map(|isa| format!("{isa:?}").to_lowercase()).collect();
    let mut lines = vec![format!("cpu    {threads} threads, kernels for {}", isas.join(", "))];
    let mut devices = vec![json!({ "device": "cpu", "threads": threads, "isas": isas })];
    for (index, gpu) in gpus().into_iter().enumerate() {
        let (major, minor) = gpu.compute_capability;
        let device = format!("gpu:{index}");
        let capability = format!("{major}.{minor}");
        lines.push(format!("{device}  {}, {}, compute capability {capability}", gpu.name, megabytes(gpu.memory_bytes)));
        devices.push(json!({
            "device": device, "name": gpu.name, "memory_bytes": gpu.memory_bytes, "compute_capability": capability,
        }));
    }
    reporter.result(&lines, &json!({ "devices": devices }))
}
