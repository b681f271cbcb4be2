//! What a graph is lowered for: a card, a precision, and a family of matrix kernels.

use super::driver::Card;
use super::element::Element;
use crate::Result;
use crate::backend::Precision;

/// The families of matrix kernels, oldest first. A layer that does not suit one takes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Path {
    /// Float32 arithmetic, on any card.
    Plain,
    /// `mma.sync` fed by `cp.async`, from Ampere on.
    Mma,
    /// `wgmma` fed by TMA, on Hopper.
    Wgmma,
}

impl Path {
    const VARIABLE: &str = "MXPRED_CUDA_PATH";

    /// The newest that the environment allows.
    pub fn from_environment() -> Result<Self> {
        match std::env::var_os(Self::VARIABLE).unwrap_or_default().to_string_lossy().as_ref() {
            "plain" => Ok(Self::Plain),
            "mma" => Ok(Self::Mma),
            "wgmma" | "" => Ok(Self::Wgmma),
            other => bail!(InvalidArgument, "{} is {other:?}, not one of plain, mma and wgmma", Self::VARIABLE),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Target {
    pub card: Card,
    pub path: Path,
    /// For products of codes, which are exact at every precision.
    pub integer_path: Path,
    /// What feature maps may be stored as.
    pub narrow: Element,
    /// How often the tensor cores go over a product: 0 on the plain path, and 3 to be as exact as float32.
    pub passes: usize,
}

impl Target {
    pub fn new(card: Card, precision: Precision, newest: Path) -> Self {
        let integer_path = newest.min(match card.generation {
            ..80 => Path::Plain,
            90 => Path::Wgmma,
            _ => Path::Mma,
        });
        let path = if precision == Precision::F32 { Path::Plain } else { integer_path };
        let narrow = match precision {
            Precision::F16 if path != Path::Plain => Element::HALF,
            Precision::Bf16 if path != Path::Plain => Element::BFloat16,
            _ => Element::FLOAT,
        };
        Self { card, path, integer_path, narrow, passes: usize::from(path != Path::Plain) }
    }
}
