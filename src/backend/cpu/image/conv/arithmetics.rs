//! Which ways of forming products a CPU offers.

use crate::Result;
use crate::backend::Precision;
use crate::backend::cpu::gemm::Arithmetic;
use crate::backend::cpu::simd::Simd;

/// Lets tests run, on one CPU, the arithmetic that another would choose.
const VARIABLE: &str = "MXPRED_CPU_ARITHMETIC";

#[derive(Clone, Debug)]
pub struct Arithmetics {
    pub(super) usable: Vec<Arithmetic>,
    /// Whether every layer that may use paired arithmetic does, whatever it costs.
    pub(super) is_paired_forced: bool,
    /// Whether the cores add in two pipes beside the two that multiply, which is what makes pairing pay.
    pub(super) has_separate_adders: bool,
}

impl Arithmetics {
    pub fn detect(simd: Simd, precision: Precision) -> Result<Self> {
        Self::with_setting(simd, precision, &std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    pub(super) fn with_setting(simd: Simd, precision: Precision, setting: &str) -> Result<Self> {
        let has_separate_adders = has_separate_adders();
        let wants_paired = match setting {
            "" => has_separate_adders,
            "plain" => false,
            "paired" => true,
            other => bail!(InvalidArgument, "{VARIABLE} is {other:?}, not one of plain and paired"),
        };
        let is_paired_forced = setting == "paired";
        let can_pair = Arithmetic::Paired.runs_on(simd);
        ensure!(can_pair || !is_paired_forced, Unsupported, "{VARIABLE}=paired needs the AVX-512 kernels");
        let mut usable = vec![Arithmetic::Plain];
        if wants_paired && can_pair {
            usable.push(Arithmetic::Paired);
        }
        if precision == Precision::Bf16 && Arithmetic::Bf16.runs_on(simd) {
            usable.push(Arithmetic::Bf16);
        }
        Ok(Self { usable, is_paired_forced, has_separate_adders })
    }
}

/// True of AMD's cores from Zen 3 on.
#[cfg(target_arch = "x86_64")]
fn has_separate_adders() -> bool {
    const ZEN_3_FAMILY: u32 = 0x19;
    #[allow(unused_unsafe, reason = "safe only in later versions of Rust")]
    // SAFETY: every x86-64 CPU has the leaves 0 and 1.
    let [identity, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let family = (version.eax >> 8 & 0xf) + (version.eax >> 20 & 0xff);
    identity.ebx.to_le_bytes() == *b"Auth" && family >= ZEN_3_FAMILY
}

#[cfg(not(target_arch = "x86_64"))]
fn has_separate_adders() -> bool {
    false
}
