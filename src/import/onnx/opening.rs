//! Opens a model for a request: writes its script, and learns what can be told of it before any run.

use std::collections::HashMap;
use std::sync::Arc;

use super::source::{Input, Source};
use super::translate::translate;
use crate::graph::{DType, Port};
use crate::import::script::{Findings, Script};
use crate::import::{InputSpec, Lowerer, Opened, OutputSpec, Request, Signature, Stage};
use crate::{ErrorCode, Result};

/// What a rehearsal tries for open sizes after the first axis: one that windows fit, then one that is never too large.
const EXAMPLE_SIZES: [usize; 2] = [64, 1];

pub fn open(source: &Source, request: &Request) -> Result<Opened> {
    let (script, mut inputs) = translate(source, request)?;
    let mut lowered = inputs.iter().all(|input| input.has_shape).then(|| script.clone().first_stage(&shapes(&inputs)));
    if let Some(Err(_)) = lowered
        && open_zero_sizes(&mut inputs, request)
    {
        lowered = None;
    }
    let outputs = match &lowered {
        Some(Ok(Stage { graph, layer_count, sequel: None })) => {
            let outputs = &graph.outputs[..graph.outputs.len() - layer_count];
            outputs.iter().map(|output| OutputSpec { port: output.port.clone(), has_shape: true }).collect()
        }
        Some(Err(error)) if error.code() != ErrorCode::Unsupported => return Err(error.clone()),
        _ => {
            let findings = rehearse(&script, &inputs)?;
            findings.refusals.ensure_none()?;
            found_outputs(source, &script, findings)
        }
    };
    let signature = Signature { inputs, outputs, draws_random_numbers: script.draws_random_numbers() };
    Ok(Opened { signature, lowerer: script, first_stage: lowered.transpose()? })
}

/// The operators that creation refuses, as far as that can be told without the caller's shapes.
pub fn refused_operators(source: &Source) -> Result<Vec<String>> {
    let request = Request::default();
    let (script, mut inputs) = translate(source, &request)?;
    open_zero_sizes(&mut inputs, &request);
    Ok(rehearse(&script, &inputs)?.refusals.operators())
}

fn shapes(inputs: &[InputSpec]) -> Vec<&[usize]> {
    inputs.iter().map(|input| &input.port.shape[..]).collect()
}

/// Takes the sizes that the file gives as 0 for open ones. Tells whether there are any.
fn open_zero_sizes(inputs: &mut [InputSpec], request: &Request) -> bool {
    let mut found = false;
    for input in inputs.iter_mut().filter(|input| input.port.is_empty()) {
        if !request.shapes.iter().any(|(name, _)| *name == input.port.name) {
            input.has_shape = false;
            found = true;
        }
    }
    found
}

fn rehearse(script: &Arc<Script>, inputs: &[InputSpec]) -> Result<Findings> {
    if inputs.iter().all(|input| input.has_shape) {
        return script.rehearse(&shapes(inputs), false);
    }
    let with_size = |size: usize| {
        let examples: Vec<Vec<usize>> = inputs.iter().map(|input| example_shape(input, size)).collect();
        script.rehearse(&examples.iter().map(Vec::as_slice).collect::<Vec<_>>(), true)
    };
    match with_size(EXAMPLE_SIZES[0]) {
        Ok(findings) if findings.outputs.iter().all(Option::is_some) || findings.refusals.ensure_none().is_err() => {
            Ok(findings)
        }
        _ => with_size(EXAMPLE_SIZES[1]),
    }
}

fn example_shape(input: &InputSpec, open_size: usize) -> Vec<usize> {
    let example = |(axis, &size): (usize, &usize)| match (size, axis) {
        (0, 0) if !input.has_shape => 1,
        (0, _) if !input.has_shape => open_size,
        _ => size,
    };
    input.port.shape.iter().enumerate().map(example).collect()
}

/// What the rehearsal found, and else what the file declares.
fn found_outputs(source: &Source, script: &Script, findings: Findings) -> Vec<OutputSpec> {
    let declared: HashMap<&str, &Input> =
        source.main.declared_outputs.iter().map(|output| (output.name.as_str(), output)).collect();
    let specs = script.output_names().zip(findings.outputs).map(|(name, found)| {
        let declared = declared.get(name);
        let declared_type = declared.and_then(|output| output.dtype.clone().ok());
        let dtype = found.as_ref().map(|found| found.dtype).or(declared_type).unwrap_or(DType::F32);
        let outline = declared.filter(|output| output.shape.is_some()).map(|output| output.outline());
        let has_shape = found.as_ref().is_some_and(|found| found.is_certain);
        let shape = match found {
            Some(found) if has_shape => found.shape,
            found => outline.or(found.map(|found| vec![0; found.shape.len()])).unwrap_or_default(),
        };
        OutputSpec { port: Port { name: name.to_owned(), dtype, shape }, has_shape }
    });
    specs.collect()
}
