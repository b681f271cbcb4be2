//! Makes one launch of small ones that run side by side, such as a decoder's three projections. A launch takes about as
//! long as each of them does.

use super::{Task, Work};
use crate::Result;
use crate::backend::cuda::driver::Order;
use crate::backend::cuda::launch::Launch;

/// Bounds the code and the parameters of a kernel.
const MOST_PARTS: usize = 4;

fn launch_of(task: &Task) -> Option<&Launch> {
    if let Work::Ready(launch) = &task.work { Some(launch) } else { None }
}

fn fits(parts: &[Task], task: &Task) -> bool {
    let launches: Option<Vec<&Launch>> = parts.iter().chain([task]).map(launch_of).collect();
    parts.len() < MOST_PARTS && launches.is_some_and(|launches| Launch::can_join(&launches))
}

fn merged(mut parts: Vec<Task>) -> Result<Task> {
    let others = parts.split_off(1);
    let mut task = parts.remove(0);
    if !others.is_empty() {
        let launches: Vec<&Launch> = [&task].into_iter().chain(&others).filter_map(launch_of).collect();
        task.work = Work::Ready(Launch::join(&launches)?);
        for layer in others.into_iter().flat_map(|other| other.layers) {
            if !task.layers.contains(&layer) {
                task.layers.push(layer);
            }
        }
    }
    Ok(task)
}

pub fn join(tasks: Vec<Task>) -> Result<Vec<Task>> {
    let mut joined: Vec<Vec<Task>> = Vec::new();
    // Where the tasks begin that run beside each other.
    let mut group = 0;
    for task in tasks {
        if task.order == Order::After {
            group = joined.len();
        }
        let is_joinable = launch_of(&task).is_some_and(Launch::is_joinable);
        match joined[group..].iter_mut().rev().take(MOST_PARTS).find(|parts| is_joinable && fits(parts, &task)) {
            Some(parts) => parts.push(task),
            None => joined.push(vec![task]),
        }
    }
    joined.into_iter().map(merged).collect()
}
