//! The floating-point mode in which kernels run.

/// While it lives, this thread keeps subnormal numbers, even if another library has turned on flush-to-zero.
pub(crate) struct KeepSubnormals {
    before: u32,
}

impl KeepSubnormals {
    pub(crate) fn new() -> Self {
        let before = control::read();
        control::write(before & !control::FLUSH);
        Self { before }
    }
}

impl Drop for KeepSubnormals {
    fn drop(&mut self) {
        control::write(self.before);
    }
}

/// The register MXCSR.
#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    /// The bits that flush results and operands.
    pub(super) const FLUSH: u32 = 0x8040;

    pub(super) fn read() -> u32 {
        let mut bits = 0u32;
        // SAFETY: it stores the register in a local variable.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut bits, options(nostack)) };
        bits
    }

    pub(super) fn write(bits: u32) {
        // SAFETY: only the handling of subnormal numbers changes, and no kernel relies on those for memory safety.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &bits, options(nostack)) };
    }
}

/// The register FPCR, whose upper half is unused.
#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    /// The bits FZ and FZ16, which flush `f32` and `f64`, and `f16`.
    pub(super) const FLUSH: u32 = (1 << 24) | (1 << 19);

    pub(super) fn read() -> u32 {
        let bits: u64;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits as u32
    }

    pub(super) fn write(bits: u32) {
        // SAFETY: only the handling of subnormal numbers changes, and no kernel relies on those for memory safety.
        unsafe { asm!("msr fpcr, {}", in(reg) u64::from(bits), options(nostack)) };
    }
}

/// WebAssembly never flushes, and other processors are left as they are.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) const FLUSH: u32 = 0;

    pub(super) fn read() -> u32 {
        0
    }

    pub(super) fn write(_: u32) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn flushing_is_turned_off_and_then_back_on() {
        let is_flushed = || black_box(black_box(f32::MIN_POSITIVE) / black_box(2.0)).to_bits() == 0;
        let _restores_the_mode = KeepSubnormals::new();
        control::write(control::read() | control::FLUSH);
        assert!(is_flushed());
        let keeping = KeepSubnormals::new();
        assert!(!is_flushed());
        drop(keeping);
        assert!(is_flushed());
    }
}
