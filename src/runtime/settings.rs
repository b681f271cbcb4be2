//! Merges creation options, environment variables and defaults.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::Result;
use crate::backend::cpu::MAX_THREADS;
use crate::backend::{self, Algorithms, CpuInt8, CpuIsa, Precision, Quantize};

const DEFAULT_QUEUE_DEPTH: usize = 4;
const MAX_QUEUE_DEPTH: usize = 65_536;
const MAX_BATCH: usize = 65_536;
const MAX_DELAY: Duration = Duration::from_secs(60);

const PRECISIONS: [(&str, Precision); 4] =
    [("f32", Precision::F32), ("tf32", Precision::Tf32), ("f16", Precision::F16), ("bf16", Precision::Bf16)];
const ALGORITHMS: [(&str, Algorithms); 2] = [("fast", Algorithms::Fast), ("direct", Algorithms::Direct)];
const QUANTIZATIONS: [(&str, Quantize); 2] = [("none", Quantize::None), ("int8", Quantize::Int8)];
const CPU_INT8: [(&str, CpuInt8); 3] = [("plain", CpuInt8::Plain), ("dot", CpuInt8::Dot), ("matrix", CpuInt8::Matrix)];
const CPU_ISAS: [(&str, CpuIsa); 4] =
    [("scalar", CpuIsa::Scalar), ("avx2", CpuIsa::Avx2), ("avx512", CpuIsa::Avx512), ("neon", CpuIsa::Neon)];

/// Where a predictor computes.
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The tuned CPU kernels.
    #[default]
    Cpu,
    /// The CUDA GPU with this index in [`gpus`](super::gpus).
    Cuda(usize),
    /// Slow and plain code on the CPU, to check the others against.
    Reference,
}

impl Device {
    pub(super) fn kind(self) -> backend::Device {
        match self {
            Self::Cpu => backend::Device::Cpu,
            Self::Cuda(_) => backend::Device::Cuda,
            Self::Reference => backend::Device::Reference,
        }
    }

    pub(super) fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "gpu {index}"),
            Self::Reference => f.write_str("reference"),
        }
    }
}

/// The options as the caller left them.
#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub device: Device,
    pub threads: Option<usize>,
    pub precision: Option<Precision>,
    pub algorithms: Option<Algorithms>,
    pub quantize: Option<Quantize>,
    pub cpu_isa: Option<CpuIsa>,
    pub cpu_int8: Option<CpuInt8>,
    pub cache_dir: Option<PathBuf>,
    pub cache_limit_mb: Option<usize>,
    pub queue_depth: Option<usize>,
    pub max_batch: Option<usize>,
    pub max_delay: Option<Duration>,
    pub parallel_runs: Option<usize>,
    pub lazy_outputs: Vec<usize>,
}

/// How a queue treats its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Serving {
    pub queue_depth: usize,
    /// In samples.
    pub max_batch: usize,
    pub max_delay: Duration,
    pub parallel_runs: usize,
}

impl Default for Serving {
    fn default() -> Self {
        Self { queue_depth: DEFAULT_QUEUE_DEPTH, max_batch: 1, max_delay: Duration::ZERO, parallel_runs: 1 }
    }
}

impl Serving {
    /// Whether requests may finish out of order.
    pub fn reorders(&self) -> bool {
        self.max_batch > 1 || self.parallel_runs > 1
    }
}

impl Settings {
    /// Fills the gaps from `environment`, where an empty variable counts as unset.
    pub fn serving(&self, environment: impl Fn(&str) -> Option<OsString>) -> Result<Serving> {
        let count = |option: Option<usize>, what: &str, variable: &str, most: usize| match option {
            Some(count) => within(what, count, most),
            None => within(variable, number(variable, text(&environment, variable))?.unwrap_or(1), most),
        };
        let max_batch = count(self.max_batch, "the largest batch", "MXPRED_MAX_BATCH", MAX_BATCH)?;
        let parallel_runs =
            count(self.parallel_runs, "the number of parallel runs", "MXPRED_PARALLEL_RUNS", MAX_THREADS)?;
        let (what, max_delay) = match self.max_delay {
            Some(delay) => ("the longest delay", delay),
            None => {
                let variable = "MXPRED_MAX_DELAY_US";
                let microseconds = number(variable, text(&environment, variable))?.unwrap_or(0);
                (variable, Duration::from_micros(microseconds as u64))
            }
        };
        ensure!(max_delay <= MAX_DELAY, InvalidArgument, "{what} must be at most {MAX_DELAY:?}, not {max_delay:?}");
        let default_depth = (DEFAULT_QUEUE_DEPTH * max_batch * parallel_runs).min(MAX_QUEUE_DEPTH);
        let queue_depth = within("the queue depth", self.queue_depth.unwrap_or(default_depth), MAX_QUEUE_DEPTH)?;
        Ok(Serving { queue_depth, max_batch, max_delay, parallel_runs })
    }

    /// Fills the gaps as [`Self::serving`] does.
    pub fn backend_options(
        self,
        parallel_runs: usize,
        environment: impl Fn(&str) -> Option<OsString>,
    ) -> Result<backend::Options> {
        let path = |name: &str| environment(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name: &str| text(&environment, name);
        let precision = choose(self.precision, "MXPRED_PRECISION", text, &PRECISIONS)?;
        let named_cache = self.cache_dir.or_else(|| path("MXPRED_CACHE_DIR"));
        let cache_limit_mb = match self.cache_limit_mb {
            None => number("MXPRED_CACHE_LIMIT_MB", text("MXPRED_CACHE_LIMIT_MB"))?,
            given => given,
        };
        let cache_limit = cache_limit_mb.map(|megabytes| (megabytes as u64).saturating_mul(1 << 20));
        Ok(backend::Options {
            device_id: if let Device::Cuda(index) = self.device { index } else { 0 },
            threads: (threads(self.threads, text)? / parallel_runs).max(1),
            parallel_runs,
            precision: precision.unwrap_or(if self.device.is_gpu() { Precision::Tf32 } else { Precision::F32 }),
            algorithms: choose(self.algorithms, "MXPRED_ALGORITHMS", text, &ALGORITHMS)?.unwrap_or_default(),
            quantize: choose(self.quantize, "MXPRED_QUANTIZE", text, &QUANTIZATIONS)?.unwrap_or_default(),
            cpu_int8: choose(self.cpu_int8, "MXPRED_CPU_INT8", text, &CPU_INT8)?,
            cpu_isa: choose(self.cpu_isa, "MXPRED_CPU_ISA", text, &CPU_ISAS)?,
            // Weights are large, so they go only where the caller has asked for a cache.
            caches_weights: named_cache.is_some(),
            cache_dir: named_cache.or_else(|| user_cache(path)),
            cache_limit: cache_limit.unwrap_or(backend::Options::default().cache_limit),
            lazy_outputs: self.lazy_outputs,
        })
    }
}

fn text(environment: impl Fn(&str) -> Option<OsString>, variable: &str) -> Option<String> {
    Some(environment(variable).filter(|value| !value.is_empty())?.to_string_lossy().trim().to_owned())
}

fn number(variable: &str, value: Option<String>) -> Result<Option<usize>> {
    let parse =
        |value: String| value.parse().map_err(|_| error!(InvalidArgument, "{variable} is {value:?}, not a number"));
    value.map(parse).transpose()
}

fn within(what: &str, count: usize, most: usize) -> Result<usize> {
    ensure!((1..=most).contains(&count), InvalidArgument, "{what} must be from 1 to {most}, not {count}");
    Ok(count)
}

fn threads(option: Option<usize>, text: impl Fn(&str) -> Option<String>) -> Result<usize> {
    if let Some(count) = option {
        return within("the number of threads", count, MAX_THREADS);
    }
    if let Some(count) = number("MXPRED_NUM_THREADS", text("MXPRED_NUM_THREADS"))? {
        return within("MXPRED_NUM_THREADS", count, MAX_THREADS);
    }
    // This one is set for other libraries too, so a value that makes no sense to us is not ours to refuse.
    let open_mp = text("OMP_NUM_THREADS").and_then(|list| list.split(',').next()?.trim().parse().ok());
    Ok(open_mp.filter(|&count| count > 0).unwrap_or_else(backend::cpu::available_threads).min(MAX_THREADS))
}

fn choose<T: Copy>(
    option: Option<T>,
    variable: &str,
    text: impl Fn(&str) -> Option<String>,
    choices: &[(&str, T)],
) -> Result<Option<T>> {
    let (None, Some(value)) = (option, text(variable)) else { return Ok(option) };
    let Some(&(_, choice)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&value)) else {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        bail!(InvalidArgument, "{variable} is {value:?}, not one of {}", names.join(", "));
    };
    Ok(Some(choice))
}

fn user_cache(path: impl Fn(&str) -> Option<PathBuf>) -> Option<PathBuf> {
    let folder = if cfg!(windows) {
        path("LOCALAPPDATA")?
    } else if cfg!(target_vendor = "apple") {
        path("HOME")?.join("Library/Caches")
    } else {
        path("XDG_CACHE_HOME").filter(|folder| folder.is_absolute()).or_else(|| Some(path("HOME")?.join(".cache")))?
    };
    Some(folder.join("mxpred"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(settings: Settings, variables: &[(&str, &str)]) -> Result<backend::Options> {
        let environment = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        let parallel_runs = settings.serving(environment)?.parallel_runs;
        settings.backend_options(parallel_runs, environment)
    }

    #[test]
    fn serving_deepens_the_queue_and_divides_the_threads() {
        assert_eq!(Settings::default().serving(|_| None), Ok(Serving::default()));
        let settings = Settings { threads: Some(7), max_batch: Some(8), ..Settings::default() };
        let expected = Serving { queue_depth: 96, max_batch: 8, max_delay: Duration::from_micros(3), parallel_runs: 3 };
        assert_eq!(settings.serving(|_| Some("3".into())), Ok(expected));
        assert_eq!(resolve(settings, &[("MXPRED_PARALLEL_RUNS", "3")]).unwrap().threads, 2);
    }

    #[test]
    fn options_win_over_variables_even_bad_ones() {
        let settings = Settings {
            threads: Some(3),
            precision: Some(Precision::F16),
            cache_dir: Some("mine".into()),
            ..Settings::default()
        };
        let variables = [("MXPRED_NUM_THREADS", "x"), ("MXPRED_PRECISION", "x"), ("MXPRED_CACHE_DIR", "theirs")];
        let options = resolve(settings, &variables).unwrap();
        assert_eq!((options.threads, options.precision, options.cache_dir), (3, Precision::F16, Some("mine".into())));
    }

    #[test]
    fn threads_come_from_our_variable_then_from_open_mp() {
        let threads = |variables| resolve(Settings::default(), variables).unwrap().threads;
        assert_eq!(threads(&[("MXPRED_NUM_THREADS", " 5 "), ("OMP_NUM_THREADS", "7")]), 5);
        assert_eq!(threads(&[("MXPRED_NUM_THREADS", ""), ("OMP_NUM_THREADS", "7,2")]), 7);
        assert_eq!(threads(&[("OMP_NUM_THREADS", "many")]), backend::cpu::available_threads());
    }

    #[test]
    fn weights_go_only_into_a_named_cache() {
        assert!(!resolve(Settings::default(), &[("HOME", "/home/me")]).unwrap().caches_weights);
        let options = resolve(Settings::default(), &[("MXPRED_CACHE_DIR", "here"), ("MXPRED_CACHE_LIMIT_MB", "3")]);
        assert!(options.is_ok_and(|options| options.caches_weights && options.cache_limit == 3 << 20));
    }

    #[test]
    fn precision_defaults_by_device() {
        let precision = |device| resolve(Settings { device, ..Settings::default() }, &[]).unwrap().precision;
        assert_eq!((precision(Device::Cpu), precision(Device::Cuda(1))), (Precision::F32, Precision::Tf32));
    }

    #[test]
    fn bad_variables_are_named() {
        for variable in [
            ("MXPRED_NUM_THREADS", "0"),
            ("MXPRED_PRECISION", "int4"),
            ("MXPRED_CPU_ISA", "sse"),
            ("MXPRED_MAX_BATCH", "0"),
            ("MXPRED_MAX_DELAY_US", "-1"),
            ("MXPRED_PARALLEL_RUNS", "513"),
        ] {
            let message = resolve(Settings::default(), &[variable]).unwrap_err().to_string();
            assert!(message.contains(variable.0) && message.contains(variable.1), "{message}");
        }
    }
}
