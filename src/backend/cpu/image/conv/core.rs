//! What sets one CPU's cores apart from another's, as far as the choice of algorithms goes.

#[derive(Clone, Copy, Debug)]
pub struct Core {
    /// Whether it adds in two pipes beside the two that multiply, which is what makes pairing pay.
    pub has_separate_adders: bool,
    pub l2_bytes: usize,
    /// Bytes that it streams in a cycle from the third-level cache, and from main memory.
    pub l3_rate: f32,
    pub memory_rate: f32,
}

/// Also stands for the cores that tell nothing about themselves.
const ZEN_5: Core = Core { has_separate_adders: true, l2_bytes: 1 << 20, l3_rate: 14.0, memory_rate: 5.5 };

impl Core {
    #[cfg(not(target_arch = "x86_64"))]
    pub fn detect() -> Self {
        Self { has_separate_adders: false, ..ZEN_5 }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn detect() -> Self {
        use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
        const ZEN_3_FAMILY: u32 = 0x19;
        /// A Xeon's third-level cache lies across a mesh. On Emerald Rapids a core read 20 GB/s from it, and 12 from memory.
        const XEON: Core = Core { l3_rate: 8.0, memory_rate: 4.8, ..ZEN_5 };
        // Not a lock, which a fork could leave shut. `cpuid` takes microseconds under a hypervisor.
        static REGISTERS: [AtomicU32; 3] = [const { AtomicU32::new(0) }; 3];

        let register = |index: usize, leaf: u32, pick: fn(std::arch::x86_64::CpuidResult) -> u32| {
            if REGISTERS[index].load(Relaxed) == 0 {
                #[allow(unused_unsafe, reason = "safe only in later versions of Rust")]
                // SAFETY: every x86-64 CPU has these leaves.
                REGISTERS[index].store(pick(unsafe { std::arch::x86_64::__cpuid(leaf) }), Relaxed);
            }
            REGISTERS[index].load(Relaxed)
        };
        let vendor = register(0, 0, |leaf| leaf.ebx).to_le_bytes();
        let version = register(1, 1, |leaf| leaf.eax);
        let l2_kilobytes = register(2, 0x8000_0006, |leaf| leaf.ecx) >> 16;
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        let is_xeon = vendor == *b"Genu" && is_x86_feature_detected!("avx512f");
        Self {
            has_separate_adders: vendor == *b"Auth" && family >= ZEN_3_FAMILY,
            // Skylake's Xeons report a quarter of their megabyte.
            l2_bytes: (l2_kilobytes as usize * 1024).max(if is_xeon { ZEN_5.l2_bytes } else { ZEN_5.l2_bytes / 4 }),
            ..if is_xeon { XEON } else { ZEN_5 }
        }
    }
}
