//! The floating-point mode in which kernels run.

/// While it lives, this thread keeps subnormal numbers, even if another library has turned on flush-to-zero.
pub(crate) struct KeepSubnormals {
    #[cfg(target_arch = "x86_64")]
    before: u32,
}

#[cfg(target_arch = "x86_64")]
impl KeepSubnormals {
    pub(crate) fn new() -> Self {
        const FLUSH_RESULTS_AND_OPERANDS: u32 = 0x8040;
        let mut before = 0u32;
        // SAFETY: it stores the SSE control register in a local variable.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut before, options(nostack)) };
        Self::set(before & !FLUSH_RESULTS_AND_OPERANDS);
        Self { before }
    }

    fn set(control: u32) {
        // SAFETY: only the handling of subnormal numbers changes, and no kernel relies on those for memory safety.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for KeepSubnormals {
    fn drop(&mut self) {
        Self::set(self.before);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl KeepSubnormals {
    pub(crate) fn new() -> Self {
        Self {}
    }
}
