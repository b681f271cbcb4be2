//! The rules of `docs/serving.md`, told from what the back end is given.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use super::rows::{BAD, Network, answer, doubled, predictor, submit};
use crate::ErrorCode;
use crate::runtime::settings::Serving;
use crate::runtime::{Predictor, TensorRef};

/// Longer than any test.
const LONG: Duration = Duration::from_secs(3600);
const PATIENCE: Duration = Duration::from_secs(300);

fn merging(max_batch: usize, max_delay: Duration) -> Serving {
    Serving { queue_depth: 64, max_batch, max_delay, parallel_runs: 1 }
}

/// With the `x` of each computation.
fn logged(serving: Serving, network: Network) -> (Predictor, Receiver<Vec<i64>>) {
    let (log, computed) = channel();
    (predictor(serving, network, move |x, _| drop(log.send(x.to_vec()))), computed)
}

/// As [`logged`]. A computation that has an `x` of 100 or more lasts until it is cancelled.
fn endless(serving: Serving) -> (Predictor, Receiver<Vec<i64>>) {
    let (log, computed) = channel();
    let predictor = predictor(serving, doubled, move |x, observer| {
        drop(log.send(x.to_vec()));
        while x.iter().any(|&x| x >= 100) && !observer.is_cancelled() {
            std::thread::sleep(Duration::from_micros(100));
        }
    });
    (predictor, computed)
}

#[test]
fn requests_are_merged_up_to_the_limit_and_get_their_own_rows() {
    let (p, computed) = logged(merging(4, LONG), doubled);
    let requests: [&[i64]; 5] = [&[1], &[2, 3], &[4, 5], &[6], &[7]];
    let runs = requests.map(|x| submit(&p, x));
    for (run, x) in runs.iter().zip(requests) {
        assert_eq!(answer(run), Ok(x.iter().map(|x| 2 * x).collect()));
        assert_eq!(run.output_shape(0).unwrap(), [x.len()]);
    }
    assert_eq!(Vec::from_iter(computed.try_iter()), [vec![1, 2, 3], vec![4, 5, 6, 7]]);
    let counts = p.statistics();
    assert_eq!((counts.submitted, counts.succeeded, counts.batches, counts.batch_sizes[1]), (5, 5, 2, 2));
    assert_eq!(counts.compute, runs[0].time().unwrap().compute + runs[4].time().unwrap().compute);
    assert_eq!(counts.queued, runs.iter().map(|run| run.time().unwrap().queued).sum());
}

#[test]
fn a_request_waits_for_company_until_the_delay_a_flush_or_a_full_queue() {
    let delay = Duration::from_millis(20);
    let (p, _) = logged(merging(4, delay), doubled);
    assert!(submit(&p, &[1]).time().unwrap().queued >= delay);

    let (p, computed) = logged(Serving { queue_depth: 3, ..merging(8, LONG) }, doubled);
    let lone = submit(&p, &[1]);
    assert_eq!(lone.wait_timeout(delay), Ok(false));
    p.flush().unwrap();
    assert_eq!(answer(&lone), Ok(vec![2]));
    assert_eq!(answer(&[2, 3, 4].map(|x| submit(&p, &[x]))[2]), Ok(vec![8]));
    assert_eq!(Vec::from_iter(computed.try_iter()), [vec![1], vec![2, 3, 4]]);
}

#[test]
fn other_shapes_and_other_standing_values_stay_apart() {
    let (p, computed) = logged(merging(8, LONG), doubled);
    let wide = |x: [i64; 2]| p.submit(&[TensorRef::new("x", &[1, 2], &x)], None).unwrap();
    let mut runs = vec![submit(&p, &[1]), wide([2, 3]), submit(&p, &[4]), wide([5, 6])];
    p.set_input("offset", &[100i64]).unwrap();
    runs.push(submit(&p, &[7]));
    p.flush().unwrap();
    let answers: Vec<_> = runs.iter().map(|run| answer(run).unwrap()).collect();
    assert_eq!(answers, [vec![2], vec![4, 6], vec![8], vec![10, 12], vec![114]]);
    assert_eq!(Vec::from_iter(computed.try_iter()), [vec![1, 4], vec![2, 3, 5, 6], vec![7]]);
}

#[test]
fn a_full_batch_and_a_plain_run_pass_a_request_that_waits() {
    let (p, _) = logged(merging(2, LONG), doubled);
    let waiting = p.submit(&[TensorRef::new("x", &[1, 2], &[1i64, 2])], None).unwrap();
    assert_eq!(answer(&[3, 4].map(|x| submit(&p, &[x]))[0]), Ok(vec![6]));
    assert_eq!(answer(&p.forward().unwrap()), Ok(vec![0]));
    assert!(!waiting.is_ready());
}

#[test]
fn a_bad_request_is_found_by_halving() {
    let (p, computed) = logged(merging(4, LONG), doubled);
    let runs = [1, 2, BAD, 4].map(|x| submit(&p, &[x]));
    assert_eq!(runs.each_ref().map(answer), [Ok(vec![2]), Ok(vec![4]), Err(ErrorCode::RunFailed), Ok(vec![8])]);
    let expected = [vec![1, 2, BAD, 4], vec![1, 2], vec![BAD, 4], vec![BAD], vec![4]];
    assert_eq!(Vec::from_iter(computed.try_iter()), expected);
    assert_eq!((p.statistics().succeeded, p.statistics().failed), (3, 1));
}

#[test]
fn samples_that_affect_each_other_are_never_merged_and_stop_waiting() {
    let networks: [Network; 2] = [|x| x.cumulative_sum(0), |x| x.mul(x.shape()[0] as i64)];
    for network in networks {
        let (p, computed) = logged(merging(2, LONG), network);
        let runs = [1, 2, 3].map(|x| submit(&p, &[x]));
        assert_eq!(runs.each_ref().map(answer), [1, 2, 3].map(|y| Ok(vec![y])));
        assert_eq!(Vec::from_iter(computed.try_iter()), [[1], [2], [3]]);
    }
}

#[test]
fn a_request_keeps_an_answer_that_only_its_own_size_gives() {
    let (p, _) = logged(merging(3, LONG), |x| if x.shape()[0] == 2 { x.flip(0) } else { Ok(x.clone()) });
    let runs = [submit(&p, &[1, 2]), submit(&p, &[3])];
    assert_eq!(runs.each_ref().map(answer), [Ok(vec![2, 1]), Ok(vec![3])]);
}

#[test]
fn a_batch_goes_on_until_its_last_member_is_cancelled() {
    let (ask, questions) = channel();
    let (tell, answers) = channel();
    let questions = Mutex::new(questions);
    let p = predictor(merging(2, LONG), doubled, move |_, observer| {
        while questions.lock().unwrap().recv() == Ok(true) {
            tell.send(observer.is_cancelled()).unwrap();
        }
    });
    // Dropped before the predictor, which it could keep from stopping.
    let ask = ask;
    let is_cancelled = || ask.send(true).map(|()| answers.recv_timeout(PATIENCE).unwrap()).unwrap();
    let runs = [1, 2, 3, 4].map(|x| submit(&p, &[x]));
    assert!(!is_cancelled());
    runs[0].cancel();
    assert!(!is_cancelled());
    ask.send(false).unwrap();
    assert_eq!([answer(&runs[0]), answer(&runs[1])], [Err(ErrorCode::Cancelled), Ok(vec![4])]);
    assert!(!is_cancelled());
    runs[2].cancel();
    runs[3].cancel();
    assert!(is_cancelled());
    assert_eq!(p.statistics().cancelled, 3);
}

#[test]
fn requests_pass_each_other_on_as_many_lanes_as_there_are() {
    let (p, computed) = endless(Serving { parallel_runs: 2, ..merging(1, Duration::ZERO) });
    let first = submit(&p, &[100]);
    assert_eq!(computed.recv_timeout(PATIENCE), Ok(vec![100]));
    assert_eq!(answer(&submit(&p, &[1])), Ok(vec![2]));
    let [_second, third] = [101, 2].map(|x| submit(&p, &[x]));
    assert_eq!(Vec::from_iter(computed.iter().take(2)), [[1], [101]]);
    assert_eq!(third.wait_timeout(Duration::from_millis(20)), Ok(false));
    first.cancel();
    assert_eq!(answer(&third), Ok(vec![4]));
}

#[test]
fn runs_on_the_standing_inputs_keep_their_order_and_hold_up_no_request() {
    let (p, _) = endless(Serving { parallel_runs: 2, ..merging(4, Duration::ZERO) });
    let [first, second] = [100i64, 1].map(|x| p.set_input("x", &[x]).and_then(|()| p.forward()).unwrap());
    assert_eq!(answer(&submit(&p, &[3])), Ok(vec![6]));
    assert!(!second.is_ready());
    first.cancel();
    assert_eq!(answer(&second), Ok(vec![2]));
}
