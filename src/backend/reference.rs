//! Runs a graph node by node through [`eval`]: slow and obvious, the oracle for the other back ends.
//! It takes graphs that have not been optimised too, and allocates as it goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Activity, Backend, Buffer, Executor, HostBuffer, Plan, Run, Span, Step};
use crate::Result;
use crate::graph::{Graph, Tensor, eval};

pub struct Reference;

impl Backend for Reference {
    fn compile(&self, graph: &Graph) -> Result<Arc<dyn Plan>> {
        graph.verify()?;
        let computed = graph.nodes.iter().filter(|node| node.is_computed());
        let steps = computed.map(|node| Step { kernel: node.op.name().into(), layers: node.layers.clone() }).collect();
        Ok(Arc::new(ReferencePlan { graph: graph.clone(), steps }))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Ok(Box::new(HostBuffer::zeroed(bytes)?))
    }

    fn accepts(&self, buffer: &dyn Buffer) -> bool {
        HostBuffer::of(buffer).is_ok()
    }
}

struct ReferencePlan {
    graph: Graph,
    steps: Vec<Step>,
}

impl Plan for ReferencePlan {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn arena_bytes(&self) -> usize {
        0
    }

    fn executor(self: Arc<Self>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self))
    }
}

impl Executor for Arc<ReferencePlan> {
    fn switch_to(&mut self, plan: &Arc<dyn Plan>) -> Result<()> {
        *self = super::own_plan(plan)?;
        Ok(())
    }

    fn run(&mut self, mut run: Run<'_>) -> Result<Duration> {
        let graph = &self.graph;
        let start = Instant::now();
        let results = graph.result_indices();
        let mut readers = graph.reader_counts();
        let mut values: Vec<Option<Tensor>> = graph.nodes.iter().map(|node| node.constant().cloned()).collect();
        for (input, buffer) in graph.inputs.iter().zip(run.inputs) {
            let port = &input.port;
            values[input.node] = Some(Tensor::build(port.dtype, &port.shape, |bytes| buffer.read(bytes))?);
        }
        for (step, (id, node)) in graph.nodes.iter().enumerate().filter(|(_, node)| node.is_computed()).enumerate() {
            run.observer.ensure_wanted()?;
            let began = start.elapsed();
            let buffers: Vec<Tensor> = node.inputs.iter().filter_map(|view| values[view.node].clone()).collect();
            let value = eval::evaluate(node, &buffers)?;
            if let Some(index) = results[id] {
                // SAFETY: a result is this run's alone until it is reported ready.
                unsafe { HostBuffer::of(&*run.results[index])?.content().as_mut() }.copy_from_slice(value.bytes());
                run.observer.result_ready(index);
            }
            values[id] = Some(value);
            for source in node.sources() {
                readers[source] -= 1;
                values[source].take_if(|_| readers[source] == 0);
            }
            if let Some(spans) = &mut run.spans {
                let [start_us, duration_us] = [began, start.elapsed() - began].map(|time| time.as_secs_f64() * 1e6);
                spans.push(Span { activity: Activity::Step(step), start_us, duration_us });
            }
        }
        Ok(start.elapsed())
    }
}
