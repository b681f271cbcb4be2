//! The helper threads that all runs of the process share.
//!
//! A run posts each parallel section on a [`Board`] and starts on its tasks at once. Helpers that are awake join in,
//! so a run never waits for one that has not begun a task. Nothing here takes a lock that a fork could leave held.

mod board;
mod placement;

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

pub use board::Tasks;
use board::{Board, Posting};
use placement::{Affinity, Crowding};

use crate::Result;
use crate::backend::thread::spawn;
use crate::machine;

/// Threads that compute one run.
pub const MAX_THREADS: usize = 512;
/// The most threads that [`Team::divide`] takes: a bit for each.
pub const MOST_DIVIDED_THREADS: usize = 64;
/// Sections that can be shared at one time; any more run on their own threads alone.
const BOARDS: usize = 16;
/// How long an idle helper stays awake: longer than the gap between two steps, or two runs of a tight loop.
const PATIENCE: Duration = Duration::from_micros(200);

/// A thread for each core that the process may use.
pub fn available_threads() -> usize {
    machine::core_count().min(MAX_THREADS)
}

/// The pool of this process. It is never freed; a forked child forgets its parent's and makes its own.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

struct Pool {
    boards: Vec<Board>,
    /// A bit for each board that may have tasks left.
    posted: AtomicU32,
    /// Live [`Team`]s. Each brings a thread of its own, which displaces a helper.
    teams: AtomicUsize,
    /// For runs side by side, which divide the helpers into groups.
    groups_taken: Vec<AtomicBool>,
    /// The core of the thread that posted the latest section.
    host_core: AtomicUsize,
    crowding: Crowding,
    helpers: Vec<Helper>,
    /// The process is ending. Any later run does without helpers.
    retired: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Helper {
    /// Where it last looked for work.
    core: AtomicUsize,
    started: AtomicBool,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Pool {
    fn get() -> &'static Self {
        if POOL.load(Acquire).is_null() {
            watch_fork_and_exit();
            let fresh = Box::into_raw(Box::new(Self {
                boards: (0..BOARDS).map(|_| Board::default()).collect(),
                posted: AtomicU32::new(0),
                teams: AtomicUsize::new(0),
                groups_taken: (0..MAX_THREADS).map(|_| AtomicBool::new(false)).collect(),
                host_core: AtomicUsize::new(usize::MAX),
                crowding: Crowding::new(),
                helpers: (1..MAX_THREADS).map(|_| Helper::default()).collect(),
                retired: AtomicBool::new(false),
            }));
            if POOL.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread's pool won, so nothing else has seen this one.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
        // SAFETY: it is set, and a published pool is never freed.
        unsafe { &*POOL.load(Acquire) }
    }

    fn start_helpers(&'static self, count: usize) -> Result<()> {
        for (index, helper) in self.helpers[..count].iter().enumerate() {
            if !helper.started.load(Relaxed) && !helper.started.swap(true, Relaxed) {
                let handle = spawn(&format!("mxpred-cpu-{index}"), 512 << 10, move || self.serve(index))
                    .inspect_err(|_| helper.started.store(false, Relaxed))?;
                *helper.handle.lock().expect("nothing panics under it") = Some(handle);
            }
        }
        Ok(())
    }

    /// The helpers that may work for a crew. Each team beyond those that it reckons with displaces one.
    fn helpers_allowed(&self, crew: Crew) -> Range<usize> {
        let displaced = self.teams.load(Relaxed).saturating_sub(crew.teams);
        crew.first_helper..crew.first_helper + crew.threads.saturating_sub(1 + displaced)
    }

    /// The first of `count` groups of helpers that no team has.
    fn take_group(&self, count: usize) -> Option<usize> {
        self.groups_taken[..count].iter().position(|taken| !taken.load(Relaxed) && !taken.swap(true, Relaxed))
    }

    fn is_on_host_core(&self) -> bool {
        placement::current_core() == Some(self.host_core.load(Relaxed))
    }

    fn serve(&self, index: usize) {
        let helper = &self.helpers[index];
        helper.thread.get_or_init(thread::current);
        let mut affinity = Affinity::widen_to_process();
        while !self.retired.load(Relaxed) {
            let mut backoff = Backoff::default();
            while !self.help(index) {
                // Losing the core here, between tasks, holds up no run.
                if !backoff.pause(|| self.crowding.yield_core(|| self.is_on_host_core())) {
                    affinity.follow_process();
                    helper.asleep.store(true, SeqCst);
                    // A section that was posted before the flag was up has woken nobody.
                    if !self.help(index) {
                        thread::park();
                    }
                    helper.asleep.store(false, Relaxed);
                    break;
                }
            }
        }
    }

    /// Ends the helpers, so that a leak checker finds no thread of ours at exit.
    #[cfg(unix)]
    fn retire(&self) {
        self.retired.store(true, Relaxed);
        for handle in self.helpers.iter().filter_map(|helper| helper.handle.try_lock().ok()?.take()) {
            handle.thread().unpark();
            // A crash handler may call `exit` on a helper.
            if !is_current(&handle) {
                drop(handle.join());
            }
        }
    }

    /// Works on one posted section, if any has a place for this helper.
    fn help(&self, index: usize) -> bool {
        let posted = self.posted.load(SeqCst);
        if let Some(core) = placement::current_core() {
            let should_leave = posted != 0 && core == self.host_core.load(Relaxed) && !self.crowding.is_crowded();
            if should_leave && placement::leave_core(core) {
                return true;
            }
            if self.helpers[index].core.load(Relaxed) != core {
                self.helpers[index].core.store(core, Relaxed);
            }
        }
        posted != 0
            && (index..index + BOARDS).map(|at| at % BOARDS).filter(|at| posted >> at & 1 == 1).any(|at| {
                let board = &self.boards[at];
                let allowed = self.helpers_allowed(board.crew());
                allowed.contains(&index) && board.join(index)
            })
    }
}

#[cfg(unix)]
fn watch_fork_and_exit() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    extern "C" fn forget() {
        POOL.store(ptr::null_mut(), SeqCst);
    }
    extern "C" fn retire() {
        // SAFETY: a published pool is never freed.
        if let Some(pool) = unsafe { POOL.load(Acquire).as_ref() } {
            pool.retire();
        }
    }
    if !REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handlers stay loaded, and the first only stores to an atomic, which is allowed in a forked child.
        unsafe {
            libc::pthread_atfork(None, None, Some(forget));
            libc::atexit(retire);
        }
    }
}

/// Without `thread::current`, which would allocate for a thread of the host's.
#[cfg(unix)]
fn is_current(thread: &JoinHandle<()>) -> bool {
    use std::os::unix::thread::JoinHandleExt;
    // SAFETY: the call has no precondition.
    thread.as_pthread_t() as libc::pthread_t == unsafe { libc::pthread_self() }
}

#[cfg(not(unix))]
fn watch_fork_and_exit() {}

/// Waits by spinning, for a limited time.
#[derive(Default)]
struct Backoff {
    spins: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Pauses briefly, and calls `now_and_then` every few microseconds. False once it is time to sleep instead.
    fn pause(&mut self, now_and_then: impl FnOnce()) -> bool {
        self.spins = self.spins.wrapping_add(1);
        if !self.spins.is_multiple_of(256) {
            std::hint::spin_loop();
            return true;
        }
        now_and_then();
        self.since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
    }
}

/// The threads that a team asks for.
#[derive(Clone, Copy)]
struct Crew {
    /// Its own, and helpers from `first_helper` on.
    threads: usize,
    first_helper: usize,
    /// How many teams the cores were divided among.
    teams: usize,
}

/// The calling thread and its claim on the helpers, for the length of one run or one compilation.
pub struct Team {
    pool: &'static Pool,
    crew: Crew,
    group: Option<usize>,
    /// Whether it is some of another team's threads, and so has no claim of its own.
    is_part: bool,
}

impl Team {
    /// Starts the helpers that are missing for `threads` threads in all.
    pub fn new(threads: usize) -> Result<Self> {
        Self::among(1, threads)
    }

    /// One of so many `teams` of that size. Each keeps to a group of helpers, so that a run's data stays in their caches.
    pub fn among(teams: usize, threads: usize) -> Result<Self> {
        let pool = Pool::get();
        let threads = threads.clamp(1, MAX_THREADS);
        let teams = teams.clamp(1, MAX_THREADS / threads);
        pool.start_helpers(teams * (threads - 1))?;
        pool.teams.fetch_add(1, Relaxed);
        let group = if teams > 1 && threads > 1 { pool.take_group(teams) } else { None };
        Ok(Self {
            pool,
            crew: Crew { threads, first_helper: group.unwrap_or(0) * (threads - 1), teams },
            group,
            is_part: false,
        })
    }

    /// Has the tasks `0..count` done. Each thread that takes part calls `work` once, with a seat of its own below
    /// the number of threads, and draws tasks until none is left. A panic in any of them is resumed here.
    pub fn share(&self, count: usize, work: &(dyn Fn(usize, Tasks<'_>) + Sync)) {
        self.post(count, None, work);
    }

    /// Calls `work` once for each part, side by side, with a team of the threads in that part's seats. The seats are
    /// disjoint, and those of the first part start at 0. A part whose first thread is late is led by the caller.
    pub fn divide(&self, parts: &[Range<usize>], work: &(dyn Fn(usize, &Self) + Sync)) {
        let leaders = parts.iter().fold(0, |leaders, seats| leaders | 1 << seats.start);
        let unclaimed = AtomicU64::new(leaders);
        self.post(self.crew.threads, Some(leaders), &|seat, _| {
            for (index, seats) in parts.iter().enumerate().filter(|(_, seats)| seat == 0 || seats.start == seat) {
                let bit = 1 << seats.start;
                if unclaimed.fetch_and(!bit, Relaxed) & bit != 0 {
                    let crew =
                        Crew { threads: seats.len(), first_helper: self.crew.first_helper + seats.start, ..self.crew };
                    work(index, &Self { pool: self.pool, crew, group: None, is_part: true });
                }
            }
        });
    }

    /// `invited` has a bit for each seat that may take part, if not all may.
    fn post(&self, count: usize, invited: Option<u64>, work: &(dyn Fn(usize, Tasks<'_>) + Sync)) {
        let allowed = self.pool.helpers_allowed(self.crew);
        let helpers = allowed.len().min(count.saturating_sub(1));
        let shareable = helpers > 0 && u32::try_from(count).is_ok();
        let Some(at) = shareable.then(|| self.pool.boards.iter().position(Board::reserve)).flatten() else {
            return work(0, Tasks::alone(count));
        };
        let announce = || {
            // Helpers keep off the core of the thread that drives the run, and not off each other's.
            let core = if self.is_part { None } else { placement::current_core() };
            let mut may_wait_here = false;
            if let Some(core) = core.filter(|&core| core != self.pool.host_core.load(Relaxed)) {
                self.pool.host_core.store(core, Relaxed);
            }
            self.pool.posted.fetch_or(1 << at, SeqCst);
            for helper in &self.pool.helpers[allowed.start..][..helpers] {
                if helper.asleep.load(SeqCst) && helper.asleep.swap(false, Relaxed) {
                    helper.thread.get().inspect(|thread| thread.unpark());
                    may_wait_here = true;
                }
                may_wait_here |= core == Some(helper.core.load(Relaxed));
            }
            // A helper that is queued behind this thread must run for a moment to move away.
            if may_wait_here && core.is_some() && !self.pool.crowding.is_crowded() {
                self.pool.crowding.yield_core(|| false);
            }
        };
        let withdraw = || _ = self.pool.posted.fetch_and(!(1 << at), Relaxed);
        self.pool.boards[at].host(
            Posting { crew: self.crew, invited, expected: helpers + 1, count },
            work,
            announce,
            withdraw,
        );
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if !self.is_part {
            self.pool.teams.fetch_sub(1, Relaxed);
        }
        if let Some(group) = self.group {
            self.pool.groups_taken[group].store(false, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    fn assert_each_task_runs_once(team: &Team, count: usize) {
        let done: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
        let seats: Vec<_> = (0..team.crew.threads).map(|_| AtomicBool::new(false)).collect();
        team.share(count, &|seat, tasks| {
            assert!(!seats[seat].swap(true, Relaxed), "seat {seat} was given twice");
            for task in tasks {
                _ = done[task].fetch_add(1, Relaxed);
            }
        });
        assert!(done.iter().all(|times| times.load(Relaxed) == 1));
    }

    #[test]
    fn concurrent_teams_do_each_task_once() {
        thread::scope(|scope| {
            for threads in [1, 3, 8, 8] {
                let team = Team::new(threads).unwrap();
                scope.spawn(move || {
                    for round in 0..2000 {
                        assert_each_task_runs_once(&team, round % 70);
                    }
                });
            }
        });
    }

    #[test]
    fn teams_side_by_side_have_helpers_of_their_own() {
        let teams = [(); 2].map(|()| Team::among(40, 3).unwrap());
        let [first, second] = teams.each_ref().map(|team| team.pool.helpers_allowed(team.crew));
        assert!(first.len() == 2 && second.len() == 2 && !first.contains(&second.start), "{first:?}, {second:?}");
        thread::scope(|scope| {
            for team in &teams {
                scope.spawn(move || (0..500).for_each(|round| assert_each_task_runs_once(team, round % 70)));
            }
        });
    }

    #[test]
    fn each_part_of_a_team_is_led_once_and_has_its_own_seats() {
        let team = Team::new(7).unwrap();
        for round in 0..2000 {
            let led = [(); 3].map(|()| AtomicUsize::new(0));
            team.divide(&[0..2, 2..3, 3..7], &|part, team| {
                led[part].fetch_add(1, Relaxed);
                assert_each_task_runs_once(team, round % 20);
            });
            assert_eq!(led.map(AtomicUsize::into_inner), [1; 3]);
        }
    }

    /// Holds the first seat until a helper has come and called `on_helper`.
    fn meet_a_helper(on_helper: impl Fn() + Sync) {
        let met = AtomicBool::new(false);
        // More threads than other tests have teams, so that a helper is allowed.
        Team::new(40).unwrap().share(2, &|seat, tasks| {
            if seat > 0 {
                met.store(true, SeqCst);
                on_helper();
            }
            let start = Instant::now();
            while !met.load(Acquire) {
                assert!(start.elapsed().as_secs() < 600, "no helper came");
                thread::yield_now();
            }
            tasks.for_each(drop);
        });
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_pool_survives() {
        let panic = catch_unwind(AssertUnwindSafe(|| meet_a_helper(|| panic!("in a helper")))).unwrap_err();
        assert_eq!(panic.downcast_ref::<&str>(), Some(&"in a helper"));
        meet_a_helper(|| ());
    }
}
