//! Has loom try the orders in which callers, driver and notifier can meet: `make loom`.
//!
//! No timed wait ever ends here, so a wake-up that only the driver's nap would make up for shows as a deadlock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use loom::thread;

use super::mock::{FORBIDDEN, instant, read, request, set};
use super::rows;
use crate::runtime::settings::Serving;
use crate::runtime::{Predictor, Run};
use crate::{ErrorCode, Result};

fn check(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    // The first thread's stack is too small for the runtime.
    model.check(move || thread::Builder::new().stack_size(1 << 16).spawn(scenario).unwrap().join().unwrap());
}

fn late(run: &Run) -> Result<u8, ErrorCode> {
    read(run, 1).map_err(|error| error.code())
}

type Log = Arc<Mutex<Vec<Result<u8, ErrorCode>>>>;

/// Submits a run whose callback notes what its current run gives.
fn submit_logged(predictor: &Predictor, x: u8, log: &Log) -> Run {
    let log = log.clone();
    let callback = move |own: &Predictor, _| {
        let result = late(&own.current_run().unwrap());
        log.lock().unwrap().push(result);
    };
    set(predictor, x).forward_then(callback).unwrap()
}

#[test]
fn caller_and_driver_share_the_runs() {
    check(4, || {
        let p = instant(4);
        assert_eq!(late(&set(&p, 1).forward().unwrap()), Ok(3));
        let runs = [10, 20].map(|x| set(&p, x).forward().unwrap());
        assert_eq!(late(&runs[0]), Ok(12));
        assert_eq!(read(&runs[1], 0), Ok(21));
    });
}

#[test]
fn a_full_queue_lets_each_submitter_in() {
    check(3, || {
        let p = Arc::new(instant(1));
        assert_eq!(late(&set(&p, 1).forward().unwrap()), Ok(3));
        let other = p.clone();
        let other = thread::spawn(move || drop(other.forward().unwrap()));
        p.forward().unwrap();
        other.join().unwrap();
        assert_eq!(late(&p.current_run().unwrap()), Ok(3));
    });
}

#[test]
fn callbacks_come_once_and_in_order_through_a_drop() {
    check(3, || {
        let p = instant(2);
        let log = Log::default();
        submit_logged(&p, 1, &log);
        submit_logged(&p, 2, &log);
        drop(p);
        let cancelled = Err(ErrorCode::Cancelled);
        let log = log.lock().unwrap();
        assert!([[Ok(3), Ok(4)], [Ok(3), cancelled], [cancelled; 2]].iter().any(|order| **log == *order), "{log:?}");
    });
}

#[test]
fn cancelling_leaves_later_runs_alone() {
    check(3, || {
        let p = instant(2);
        let log = Log::default();
        let first = submit_logged(&p, 1, &log);
        p.cancel().unwrap();
        assert!(first.is_ready());
        let outcome = late(&first);
        assert_eq!(late(&set(&p, 5).try_forward().unwrap()), Ok(7));
        drop(p);
        assert_eq!(*log.lock().unwrap(), [outcome]);
    });
}

#[test]
fn freeing_wakes_a_waiter() {
    check(4, || {
        let p = instant(1);
        let run = set(&p, 1).forward().unwrap();
        let waiter = thread::spawn(move || late(&run));
        drop(p);
        let outcome = waiter.join().unwrap();
        assert!(matches!(outcome, Ok(3) | Err(ErrorCode::Cancelled | ErrorCode::InvalidHandle)), "{outcome:?}");
    });
}

#[test]
fn a_chain_outlives_its_source() {
    check(3, || {
        let source = instant(2);
        let reader = instant(1);
        set(&source, 1).forward().unwrap();
        reader.set_input_from_output("x", &source, 1).unwrap();
        let run = reader.forward().unwrap();
        set(&source, 50).forward().unwrap();
        drop(source);
        assert_eq!(late(&run), Ok(5));
    });
}

#[test]
fn a_failure_travels_along_a_chain() {
    check(3, || {
        let source = instant(1);
        let reader = instant(1);
        set(&source, FORBIDDEN).forward().unwrap();
        reader.set_input_from_output("x", &source, 0).unwrap();
        assert_eq!(late(&reader.forward().unwrap()), Err(ErrorCode::RunFailed));
    });
}

#[test]
fn a_callback_resubmits_or_drops_its_predictor() {
    check(3, || {
        let p = Arc::new(instant(1));
        let (done, result) = loom::sync::mpsc::channel();
        let owner = p.clone();
        let again = move |own: &Predictor, _| {
            let finish = move |_: &Predictor, run| done.send((late(&run), drop(owner)).0).unwrap();
            set(own, 5).forward_then(finish).unwrap();
        };
        p.forward_then(again).unwrap();
        drop(p);
        assert_eq!(result.recv().unwrap(), Ok(7));
    });
}

#[test]
fn an_awaited_run_finishes_after_the_caller_computed_the_last() {
    check(4, || {
        let p = instant(1);
        p.forward().unwrap().wait().unwrap();
        let run = loom::future::block_on(set(&p, 1).forward().unwrap()).unwrap();
        assert_eq!(late(&run), Ok(3));
    });
}

#[test]
fn cancelling_one_request_leaves_those_around_it() {
    check(3, || {
        let p = instant(4);
        let [first, second, third] = [10, 20, 30].map(|x| request(&p, x));
        let canceller = second.clone();
        let canceller = thread::spawn(move || canceller.cancel());
        assert_eq!(late(&third), Ok(32));
        assert_eq!(late(&first), Ok(12));
        canceller.join().unwrap();
        assert!(matches!(late(&second), Ok(22) | Err(ErrorCode::Cancelled)));
    });
}

#[test]
fn a_late_callback_comes_once_whenever_the_predictor_goes() {
    check(2, || {
        let p = instant(4);
        let run = request(&p, 10);
        let freer = thread::spawn(move || drop(p));
        let (sender, heard) = loom::sync::mpsc::channel();
        run.then(move |run| sender.send(late(&run)).unwrap()).unwrap();
        let result = heard.recv().unwrap();
        assert!(matches!(result, Ok(12) | Err(ErrorCode::Cancelled)));
        assert_eq!(late(&run), result);
        assert!(run.then(drop).is_err());
        freer.join().unwrap();
    });
}

#[test]
fn requests_leave_the_standing_input_and_the_current_run() {
    check(3, || {
        let p = Arc::new(instant(1));
        let other = p.clone();
        let other = thread::spawn(move || late(&request(&other, 20)));
        set(&p, 1).forward().unwrap();
        assert_eq!(other.join().unwrap(), Ok(22));
        assert_eq!(late(&p.current_run().unwrap()), Ok(3));
    });
}

fn merging(max_batch: usize, max_delay: Duration, parallel_runs: usize) -> Predictor {
    rows::predictor(Serving { queue_depth: 8, max_batch, max_delay, parallel_runs }, rows::doubled, |_, _| ())
}

/// Never runs out in a model check, so that a batch which nothing starts shows as a deadlock.
const LONG: Duration = Duration::from_secs(3600);

#[test]
fn a_full_batch_starts_and_a_flush_starts_the_rest() {
    check(3, || {
        let p = merging(2, LONG, 1);
        let runs = [1, 2, 3].map(|x| rows::submit(&p, &[x]));
        assert_eq!(rows::answer(&runs[1]), Ok(vec![4]));
        p.flush().unwrap();
        assert_eq!(runs.each_ref().map(rows::answer), [2, 4, 6].map(|y| Ok(vec![y])));
        assert_eq!(p.statistics().batch_sizes[..2], [1, 1]);
    });
}

#[test]
fn a_bad_request_and_a_cancelled_one_leave_their_batch() {
    check(3, || {
        let p = merging(3, Duration::ZERO, 1);
        let [bad, cancelled, good] = [rows::BAD, 2, 3].map(|x| rows::submit(&p, &[x]));
        cancelled.cancel();
        assert_eq!(rows::answer(&good), Ok(vec![6]));
        assert_eq!(rows::answer(&bad), Err(ErrorCode::RunFailed));
        assert!([Ok(vec![4]), Err(ErrorCode::Cancelled)].contains(&rows::answer(&cancelled)));
    });
}

#[test]
fn two_drivers_share_requests_and_keep_other_runs_in_order() {
    check(2, || {
        let p = merging(1, Duration::ZERO, 2);
        let request = rows::submit(&p, &[1]);
        let [first, second] = [(); 2].map(|()| p.forward().unwrap());
        second.wait().unwrap();
        assert!(first.is_ready());
        assert_eq!(rows::answer(&request), Ok(vec![2]));
    });
}

#[test]
fn freeing_ends_batches_on_two_drivers() {
    check(2, || {
        let p = merging(2, Duration::ZERO, 2);
        let runs = [1, 2, 3].map(|x| rows::submit(&p, &[x]));
        drop(p);
        for (run, y) in runs.iter().zip([2, 4, 6]) {
            assert!(run.is_ready() && [Ok(vec![y]), Err(ErrorCode::Cancelled)].contains(&rows::answer(run)));
        }
    });
}
