//! Which ways of forming products a CPU offers.

use super::core::Core;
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
}

impl Arithmetics {
    pub fn detect(simd: Simd, precision: Precision) -> Result<Self> {
        Self::with_setting(simd, precision, &std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    pub(super) fn with_setting(simd: Simd, precision: Precision, setting: &str) -> Result<Self> {
        let wants_paired = match setting {
            "" => Core::detect().has_separate_adders,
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
        let narrow: &[Arithmetic] = match precision {
            Precision::Bf16 if setting == "plain" => &[Arithmetic::Bf16],
            Precision::Bf16 => &[Arithmetic::Bf16, Arithmetic::Bf16Amx],
            Precision::F16 => &[Arithmetic::F16],
            _ => &[],
        };
        usable.extend(narrow.iter().filter(|arithmetic| arithmetic.runs_on(simd)));
        Ok(Self { usable, is_paired_forced })
    }
}
