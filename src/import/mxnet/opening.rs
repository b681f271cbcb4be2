//! Opens a symbol for a request, and lowers it again for other shapes.

use std::collections::HashMap;
use std::sync::Arc;

use super::selection::{Role, Selection};
use super::{Network, lowering, scripting};
use crate::Result;
use crate::graph::{Graph, Port};
use crate::import::script::Script;
use crate::import::{InputSpec, Lowerer, Opened, OutputSpec, Request, Signature, Stage};

struct OpenedSymbol {
    network: Arc<Network>,
    request: Request,
    /// As at creation.
    inputs: Vec<Port>,
    output_count: usize,
}

/// The graph that settles every shape, and the script that takes its place if the symbol has control flow.
struct Settled {
    graph: Graph,
    script: Option<Script>,
}

fn settle(network: &Arc<Network>, selection: &Selection, request: &Request) -> Result<Settled> {
    let (builder, lowered) = lowering::lower(selection, request)?;
    let script =
        selection.has_control_flow().then(|| scripting::write(network, selection, request, &builder, &lowered));
    Ok(Settled { script: script.transpose()?, graph: builder.finish() })
}

pub fn open(network: Arc<Network>, request: &Request) -> Result<Opened> {
    let selection = Selection::new(&network, &request.outputs)?;
    selection.ensure_supported()?;
    selection.ensure_weights(request)?;
    let settled = settle(&network, &selection, request)?;
    let graph = &settled.graph;
    let output_count = selection.outputs.len();
    let inputs = graph.inputs.iter().map(|input| InputSpec {
        port: input.port.clone(),
        has_shape: true,
        fixed_sizes: None,
        follows_source: false,
        is_read: selection.roles[network.symbol.variables[&*input.port.name]] >= Role::Read,
        initial: input.initial.clone(),
    });
    let outputs =
        graph.outputs[..output_count].iter().map(|output| OutputSpec { port: output.port.clone(), has_shape: true });
    let signature = Signature { inputs: inputs.collect(), outputs: outputs.collect(), draws_random_numbers: false };
    let inputs = signature.inputs.iter().map(|input| input.port.clone()).collect();
    let opened = OpenedSymbol { network, request: request.clone(), inputs, output_count };
    let first_stage = Some(opened.stage(settled)?);
    Ok(Opened { signature, lowerer: Arc::new(opened), first_stage })
}

impl OpenedSymbol {
    fn stage(&self, Settled { graph, script }: Settled) -> Result<Stage> {
        let Some(script) = script else {
            return Ok(Stage { layer_count: graph.outputs.len() - self.output_count, graph, sequel: None });
        };
        Arc::new(script).first_stage(&graph.inputs.iter().map(|input| &*input.port.shape).collect::<Vec<_>>())
    }

    fn lower<'a>(&self, listed: impl Iterator<Item = (&'a Port, &'a [usize])>) -> Result<Settled> {
        let shapes = listed.map(|(port, shape)| (port.name.clone(), shape.to_vec())).collect();
        let request = Request { shapes, ..self.request.clone() };
        settle(&self.network, &Selection::new(&self.network, &request.outputs)?, &request)
    }

    /// Lists only the inputs whose shapes have changed, and has those of the others follow, as reshaping does.
    fn lower_inferring(&self, shapes: &[&[usize]]) -> Result<Settled> {
        let given = || self.inputs.iter().zip(shapes.iter().copied());
        let changed = self.lower(given().filter(|(port, shape)| port.shape != *shape))?;
        let inferred: HashMap<&str, &[usize]> =
            changed.graph.inputs.iter().map(|input| (&*input.port.name, &*input.port.shape)).collect();
        self.lower(given().map(|(port, shape)| (port, inferred.get(&*port.name).copied().unwrap_or(shape))))
    }
}

impl Lowerer for OpenedSymbol {
    fn first_stage(self: Arc<Self>, shapes: &[&[usize]]) -> Result<Stage> {
        let as_given = self.lower(self.inputs.iter().zip(shapes.iter().copied()));
        self.stage(as_given.or_else(|error| self.lower_inferring(shapes).map_err(|_| error))?)
    }
}
