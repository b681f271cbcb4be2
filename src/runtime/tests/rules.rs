//! The rules of `docs/async.md`, with the order of events forced by holding runs halfway.

use std::pin::pin;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use super::mock::{FORBIDDEN, instant, predictor, read, request, set};
use crate::runtime::{Device, Predictor, TensorRef};
use crate::{ErrorCode, Result};

const PATIENCE: Duration = Duration::from_secs(300);

/// Holds each run of a predictor after its early output.
struct Gate {
    arrivals: Receiver<()>,
    passes: Sender<()>,
}

impl Gate {
    fn await_run(&self) {
        self.arrivals.recv_timeout(PATIENCE).expect("no run started");
    }

    fn pass(&self, runs: usize) {
        for _ in 0..runs {
            self.passes.send(()).unwrap();
        }
    }
}

/// The gate comes last, so that it is dropped first and cannot keep the predictor from stopping.
fn gated(device: Device, depth: usize) -> (Predictor, Gate) {
    let (arrive, arrivals) = channel();
    let (passes, pass) = channel();
    let pass = Mutex::new(pass);
    let predictor = predictor(device, depth, move |observer| {
        observer.launched();
        let _ = arrive.send(());
        let _ = pass.lock().unwrap().recv();
    });
    (predictor, Gate { arrivals, passes })
}

fn code<T: std::fmt::Debug>(result: Result<T>) -> ErrorCode {
    result.unwrap_err().code()
}

#[test]
fn runs_keep_their_inputs_and_fill_the_queue() {
    let (p, gate) = gated(Device::Cpu, 3);
    let runs = [10, 20, 30].map(|x| set(&p, x).try_forward().unwrap());
    gate.await_run();
    assert_eq!(code(set(&p, 40).try_forward()), ErrorCode::QueueFull);
    gate.pass(4);
    assert_eq!(read(&p.forward().unwrap(), 1), Ok(42));
    assert_eq!(runs.map(|run| read(&run, 1).unwrap()), [12, 22, 32]);
}

#[test]
fn an_early_output_is_read_while_the_run_goes_on() {
    let (p, gate) = gated(Device::Cpu, 4);
    let run = set(&p, 5).forward().unwrap();
    assert_eq!(read(&run, 0), Ok(6));
    assert_eq!([p.is_output_ready(0), p.is_output_ready(1), p.is_ready()], [Ok(true), Ok(false), Ok(false)]);
    assert_eq!(run.wait_timeout(Duration::from_millis(1)), Ok(false));
    gate.pass(1);
    // The executor reports seven seconds, to which finding the plan adds a little.
    assert_eq!(run.time().unwrap().compute.as_secs(), 7);
}

#[test]
fn a_failed_check_withholds_every_output() {
    let (p, gate) = gated(Device::Cpu, 4);
    let run = set(&p, FORBIDDEN).forward().unwrap();
    gate.await_run();
    assert_eq!(p.is_output_ready(0), Ok(false));
    gate.pass(1);
    assert_eq!([code(read(&run, 0)), code(read(&run, 1))], [ErrorCode::RunFailed; 2]);
}

#[test]
fn cancelling_frees_the_places_before_the_executor_stops() {
    let (p, gate) = gated(Device::Cpu, 2);
    let cancelled = [1, 2].map(|x| set(&p, x).try_forward().unwrap());
    gate.await_run();
    p.cancel().unwrap();
    assert_eq!(cancelled.map(|run| code(run.wait())), [ErrorCode::Cancelled; 2]);
    let later = [3, 4].map(|x| set(&p, x).try_forward().unwrap());
    gate.pass(3);
    assert_eq!(later.map(|run| read(&run, 1).unwrap()), [5, 6]);
    assert_eq!(gate.arrivals.try_iter().count(), 2, "the queued run was started");
}

#[test]
fn dropping_a_source_spares_only_the_runs_up_to_the_one_taken() {
    let (source, gate) = gated(Device::Cpu, 4);
    let reader = instant(4);
    let (done, log) = channel();
    let submit = |x| {
        let done = done.clone();
        set(&source, x).forward_then(move |_, run| done.send(read(&run, 1).map_err(|error| error.code())).unwrap())
    };
    submit(1).and(submit(2)).unwrap();
    reader.set_input_from_output("x", &source, 1).unwrap();
    submit(3).unwrap();
    let run = reader.forward().unwrap();
    // Inside a callback dropping does not wait, so it is sure to happen while the first run is held.
    let (dropped, has_dropped) = channel();
    let other = instant(1);
    let drop_source = move |_: &Predictor, _| {
        drop(source);
        dropped.send(()).unwrap();
    };
    other.forward_then(drop_source).unwrap();
    has_dropped.recv().unwrap();
    gate.pass(2);
    assert_eq!(read(&run, 1), Ok(6));
    assert_eq!(log.iter().take(3).collect::<Vec<_>>(), [Ok(3), Ok(4), Err(ErrorCode::Cancelled)]);
}

#[test]
fn a_run_starts_although_its_caller_stops_computing_its_own() {
    let (started, starts) = channel();
    let p = predictor(Device::Cpu, 4, move |_| started.send(()).unwrap());
    for _ in 0..20 {
        for _ in 0..50 {
            p.forward().unwrap().wait().unwrap();
        }
        assert_eq!(starts.try_iter().count(), 50);
        p.forward().unwrap();
        starts.recv_timeout(PATIENCE).expect("nothing drove the run");
    }
}

#[test]
fn a_panic_fails_one_run_or_ends_one_callback() {
    let runs = AtomicUsize::new(0);
    let p = predictor(Device::Cpu, 4, move |_| assert!(runs.fetch_add(1, SeqCst) > 0, "a fault"));
    let first = p.forward_then(|_, _| panic!("in a callback")).unwrap();
    let (done, result) = channel();
    set(&p, 1).forward_then(move |_, run| done.send(read(&run, 1)).unwrap()).unwrap();
    assert_eq!(result.recv_timeout(PATIENCE), Ok(Ok(3)));
    assert!(first.wait().unwrap_err().message().contains("a fault"));
}

#[test]
fn a_callback_never_computes() {
    let (computed, threads) = channel();
    let other = predictor(Device::Cpu, 4, move |_| computed.send(thread::current().id()).unwrap());
    let (done, notifier) = channel();
    let p = instant(1);
    p.forward_then(move |_, _| {
        for _ in 0..100 {
            other.forward().unwrap().wait().unwrap();
        }
        done.send(thread::current().id()).unwrap();
    })
    .unwrap();
    let notifier = notifier.recv_timeout(PATIENCE).unwrap();
    assert_eq!(threads.try_iter().filter(|&thread| thread != notifier).count(), 100);
}

#[test]
fn a_run_is_a_future_that_wakes_once() {
    struct Alarm(Sender<()>);
    impl Wake for Alarm {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (p, gate) = gated(Device::Cpu, 4);
    let (alarm, rings) = channel();
    let waker = Waker::from(Arc::new(Alarm(alarm)));
    let mut context = Context::from_waker(&waker);
    let mut future = pin!(async { read(&set(&p, 8).try_forward()?.await?, 1) });
    assert!((0..3).all(|_| future.as_mut().poll(&mut context).is_pending()));
    gate.pass(1);
    rings.recv_timeout(PATIENCE).unwrap();
    assert_eq!(future.poll(&mut context), Poll::Ready(Ok(10)));
    rings.recv_timeout(Duration::from_millis(20)).expect_err("woken twice");
}

#[test]
fn a_run_on_a_stream_returns_once_launched_and_uses_bound_memory() {
    let (p, gate) = gated(Device::Cuda(0), 4);
    let input = Arc::new(AtomicU8::new(30));
    let output = Arc::new(AtomicU8::new(0));
    let address = |memory: &Arc<AtomicU8>| Arc::as_ptr(memory).expose_provenance() as u64;
    // SAFETY: the mock takes these addresses, and never looks at the stream.
    let run = unsafe {
        assert_eq!(code(p.bind_input("x", address(&input), 2)), ErrorCode::InvalidArgument);
        p.bind_input("x", address(&input), 1).and(p.bind_output(1, address(&output), 1)).unwrap();
        p.forward_on_stream(0x100).unwrap()
    };
    assert!(!run.is_ready());
    gate.pass(2);
    assert_eq!((read(&run, 1), output.load(SeqCst)), (Ok(32), 32));
    drop(run);
    p.unbind_output(1).unwrap();
    assert_eq!((read(&set(&p, 1).forward().unwrap(), 1), output.load(SeqCst), input.load(SeqCst)), (Ok(3), 32, 30));
}

#[cfg(target_os = "linux")]
#[test]
fn the_hosts_signals_stay_off_our_threads() {
    fn blocks(signal: libc::c_int) -> bool {
        // SAFETY: zeros are a valid signal set, and a null new mask only asks.
        unsafe {
            let mut mask = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &mut mask);
            libc::sigismember(&mask, signal) == 1
        }
    }
    let (done, masks) = channel();
    let p = instant(1);
    p.forward_then(move |_, _| done.send([libc::SIGTERM, libc::SIGSEGV].map(blocks)).unwrap()).unwrap();
    assert_eq!((masks.recv_timeout(PATIENCE), blocks(libc::SIGTERM)), (Ok([true, false]), false));
}

#[test]
fn a_cancelled_request_gives_up_its_place_and_leaves_the_others() {
    let (p, gate) = gated(Device::Cpu, 3);
    let [first, second, third] = [10, 20, 30].map(|x| request(&p, x));
    gate.await_run();
    let fourth = || p.submit(&[TensorRef::new("x", &[1], &[40u8])], Some(Duration::from_millis(5)));
    assert_eq!(code(fourth()), ErrorCode::QueueFull);
    second.cancel();
    let fourth = fourth().unwrap();
    assert_eq!(code(read(&second, 1)), ErrorCode::Cancelled);
    gate.pass(3);
    assert_eq!([first, third, fourth].map(|run| read(&run, 1).unwrap()), [12, 32, 42]);
    assert_eq!(code(p.current_run()), ErrorCode::NoRun);
}

#[test]
fn a_request_outlives_its_predictor_and_still_calls_back() {
    let p = instant(4);
    let run = request(&p, 5);
    run.wait().unwrap();
    drop(p);
    let (sender, heard) = channel();
    run.then(move |run| sender.send((thread::current().id(), run.output_bytes(1).unwrap().2.to_vec())).unwrap())
        .unwrap();
    let (thread, bytes) = heard.recv_timeout(PATIENCE).unwrap();
    assert!(thread != thread::current().id() && bytes == [7]);
    assert_eq!(code(run.then(drop)), ErrorCode::InvalidArgument);
}

#[test]
fn the_shape_of_a_queued_run_is_known_without_waiting() {
    let (p, gate) = gated(Device::Cpu, 3);
    let held = request(&p, 1);
    gate.await_run();
    let queued = p.submit(&[TensorRef::new("x", &[1, 1, 1], &[2u8])], None).unwrap();
    assert_eq!(queued.output_shape(1).unwrap(), [1, 1, 1]);
    assert!(!held.is_ready());
}
