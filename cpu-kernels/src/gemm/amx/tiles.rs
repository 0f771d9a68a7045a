//! The tile instructions of AMX, as the pages `LDTILECFG` and `TDPBF16PS` of Intel's software developer's manual define
//! them. Stable Rust has no intrinsics for them, so they are inline assembly.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::{TILE_ROWS, TILE_WORDS};

/// Eight tile registers of 16 rows by 16 words. A register is named by its number, and strides count bytes.
///
/// # Safety of the methods
/// [`configure`](Self::configure) needs a processor that [has the tiles](is_available). A pointer must be valid for a
/// whole tile.
pub(super) trait Tiles: 'static {
    /// Sets the registers up for this thread, until the result is dropped.
    unsafe fn configure() -> Self;
    fn zero<const TILE: u8>(&mut self);
    unsafe fn load<const TILE: u8>(&mut self, from: *const f32, stride: usize);
    /// Loads data that should not displace other data from the L1 cache.
    unsafe fn stream<const TILE: u8>(&mut self, from: *const f32, stride: usize);
    unsafe fn store<const TILE: u8>(&mut self, to: *mut f32, stride: isize);
    /// `SUMS += LEFT · RIGHT`, where a word is four `u8` in `LEFT` and four `i8` in `RIGHT`, or else two `bf16`.
    fn multiply<const INT8: bool, const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self);
}

/// Whether the processor has tiles of `bf16` and int8, and the system lets this process use them.
pub(crate) fn is_available() -> bool {
    /// AMX-BF16, AMX-TILE and AMX-INT8. A processor with AVX-512 has this leaf.
    const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    static IS_AVAILABLE: LazyLock<bool> =
        LazyLock::new(|| __cpuid_count(7, 0).edx & FEATURES == FEATURES && request_permission());
    *IS_AVAILABLE
}

/// Linux saves the tiles only for a process that has asked, since they enlarge its signal frames.
#[cfg(target_os = "linux")]
fn request_permission() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches no memory of the process.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request_permission() -> bool {
    false
}

/// The processor's own registers. The compiler never uses them, so they keep their contents between instructions.
pub(super) struct Hardware(());

#[repr(C, align(64))]
struct Config {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

static CONFIG: Config = Config {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [[(TILE_WORDS * size_of::<f32>()) as u16; 8], [0; 8]],
    rows: [[TILE_ROWS as u8; 8], [0; 8]],
};

/// An instruction that keeps the stack and the flags.
macro_rules! instruction {
    ($($text:tt)*) => {
        // SAFETY: a `Hardware` proves that the tiles are configured; for the rest, the function's caller vouches.
        unsafe { asm!($($text)*, options(nostack, preserves_flags)) }
    };
}

impl Tiles for Hardware {
    #[inline(always)]
    unsafe fn configure() -> Self {
        instruction!("ldtilecfg [{}]", in(reg) &raw const CONFIG, options(readonly));
        Self(())
    }

    #[inline(always)]
    fn zero<const TILE: u8>(&mut self) {
        instruction!("tilezero tmm{}", const TILE, options(nomem));
    }

    #[inline(always)]
    unsafe fn load<const TILE: u8>(&mut self, from: *const f32, stride: usize) {
        instruction!("tileloadd tmm{}, [{} + {} * 1]", const TILE, in(reg) from, in(reg) stride, options(readonly));
    }

    #[inline(always)]
    unsafe fn stream<const TILE: u8>(&mut self, from: *const f32, stride: usize) {
        instruction!("tileloaddt1 tmm{}, [{} + {} * 1]", const TILE, in(reg) from, in(reg) stride, options(readonly));
    }

    #[inline(always)]
    unsafe fn store<const TILE: u8>(&mut self, to: *mut f32, stride: isize) {
        instruction!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const TILE);
    }

    #[inline(always)]
    fn multiply<const INT8: bool, const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self) {
        if INT8 {
            instruction!("tdpbusd tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT, options(nomem));
        } else {
            instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT, options(nomem));
        }
    }
}

/// Released tiles cost nothing when the system switches threads, and are free for other libraries to configure.
impl Drop for Hardware {
    #[inline(always)]
    fn drop(&mut self) {
        instruction!("tilerelease", options(nomem));
    }
}
