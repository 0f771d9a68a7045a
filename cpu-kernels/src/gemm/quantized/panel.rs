//! Reading the [panels](PanelLayout) of quantised weights, which are one vector wide.

use ferrule_tensor_core::DType;
use ferrule_tensor_core::blocks::{Codes, FactorPlace, PanelLayout, UNIT};

use crate::simd::{Simd, prefetch};

/// The quads in a unit.
pub(super) const QUADS: usize = UNIT / 4;

const LINE_BYTES: usize = 64;

/// How the codes of a unit are stored.
pub(super) trait CodeKind {
    /// Gives the codes of a quad, one in each byte.
    unsafe fn quad<S: Simd>(unit: *const u8, quad: usize, levels: &[u8; 16]) -> S;
}

/// See [`Codes::Planes`].
pub(super) struct Planes<const LOW: usize, const HIGH: usize>;

/// See [`Codes::Levels`].
pub(super) struct Levels;

#[inline(always)]
unsafe fn plane<S: Simd>(start: *const u8, bits: usize, quad: usize) -> S {
    // SAFETY: the caller's plane has a vector for each of its bits.
    let word = unsafe { S::load(start.cast::<f32>().add(quad * bits / 8 * S::LANES)) };
    word.shift_right((quad * bits % 8) as u32).and(0x0101_0101 * ((1 << bits) - 1))
}

impl<const LOW: usize, const HIGH: usize> CodeKind for Planes<LOW, HIGH> {
    #[inline(always)]
    unsafe fn quad<S: Simd>(unit: *const u8, quad: usize, _: &[u8; 16]) -> S {
        // SAFETY: the caller's unit has both planes.
        unsafe {
            let low = plane::<S>(unit, LOW, quad);
            if HIGH == 0 {
                return low;
            }
            low.add_i32(plane::<S>(unit.add(4 * LOW * S::LANES), HIGH, quad).shift_left(LOW as u32))
        }
    }
}

impl CodeKind for Levels {
    #[inline(always)]
    unsafe fn quad<S: Simd>(unit: *const u8, quad: usize, levels: &[u8; 16]) -> S {
        // SAFETY: the caller's unit has the plane.
        unsafe { plane::<S>(unit, 4, quad).look_up(levels) }
    }
}

/// Evaluates an expression with names bound to the [`CodeKind`] of integer `Codes`, and to a bound on their bits.
macro_rules! with_codes {
    ($codes:expr, $kind:ident, $bits:ident => $body:expr) => {
        with_codes!(@ $codes, $kind, $bits, $body, [2, 0, 4], [2, 1, 4], [4, 0, 4], [4, 1, 7], [4, 2, 7], [8, 0, 8])
    };
    (@ $codes:expr, $kind:ident, $bits:ident, $body:expr, $([$low:literal, $high:literal, $bound:literal]),*) => {
        match $codes {
            $(ferrule_tensor_core::blocks::Codes::Planes { low: $low, high: $high } => {
                type $kind = $crate::gemm::quantized::panel::Planes<$low, $high>;
                #[allow(dead_code, reason = "only integer kernels need it")]
                const $bits: u32 = $bound;
                $body
            })*
            _ => {
                type $kind = $crate::gemm::quantized::panel::Levels;
                #[allow(dead_code, reason = "only integer kernels need it")]
                const $bits: u32 = 8;
                $body
            }
        }
    };
}

pub(super) use with_codes;

/// A layout with the positions that kernels need worked out.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) layout: PanelLayout,
    pub(super) levels: [u8; 16],
    scales: FactorPlace,
    offsets: Option<FactorPlace>,
    first_unit: usize,
    pub(super) unit_bytes: usize,
    block_bytes: usize,
    block_units: usize,
    /// The groups in a unit, or 0 if a block is one group.
    unit_groups: usize,
}

impl Format {
    pub(super) fn new(layout: PanelLayout) -> Self {
        Self {
            layout,
            levels: if let Codes::Levels(levels) = layout.codes { levels } else { [0; 16] },
            scales: layout.scales(),
            offsets: layout.offsets(),
            first_unit: layout.units(),
            unit_bytes: layout.codes.bytes(),
            block_bytes: layout.block_bytes(),
            block_units: layout.block / UNIT,
            unit_groups: if layout.groups() > 1 { UNIT / layout.group } else { 0 },
        }
    }

    /// Whether each half of a unit has scales of its own.
    #[inline(always)]
    pub(super) fn has_halves(&self) -> bool {
        self.unit_groups == 2
    }

    /// The bytes that a unit takes in a column, with its share of its block's scales.
    pub(super) fn bytes_per_unit(&self) -> usize {
        self.block_bytes.div_ceil(self.block_units)
    }
}

/// Neighbouring panels of one matrix.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub(super) start: *const u8,
    pub(super) panel_bytes: usize,
    /// At least one.
    pub(super) panels: usize,
}

/// Walks along K through `PANELS` panels of a strip at once. If the strip has fewer, its last one is repeated.
pub(super) struct Cursor<'a, const PANELS: usize> {
    format: &'a Format,
    /// The start of the present block in each panel, and the number of the unit in that.
    blocks: [*const u8; PANELS],
    unit: usize,
}

impl<'a, const PANELS: usize> Cursor<'a, PANELS> {
    #[inline(always)]
    pub(super) fn new<S: Simd>(format: &'a Format, strip: Strip, first_panel: usize, unit: usize) -> Self {
        let start = strip.start.wrapping_add(unit / format.block_units * format.block_bytes * S::LANES);
        let mut blocks = [start; PANELS];
        for (panel, block) in blocks.iter_mut().enumerate() {
            *block = start.wrapping_add((first_panel + panel).min(strip.panels - 1) * strip.panel_bytes);
        }
        Self { format, blocks, unit: unit % format.block_units }
    }

    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self) {
        self.unit += 1;
        if self.unit == self.format.block_units {
            self.unit = 0;
            for block in &mut self.blocks {
                *block = block.wrapping_add(self.format.block_bytes * S::LANES);
            }
        }
    }

    /// The present unit of a panel.
    #[inline(always)]
    pub(super) fn unit<S: Simd>(&self, panel: usize) -> *const u8 {
        self.blocks[panel].wrapping_add((self.format.first_unit + self.unit * self.format.unit_bytes) * S::LANES)
    }

    /// Prefetches as much of each panel as a unit takes, from so many bytes after the present one.
    #[inline(always)]
    pub(super) fn prefetch<S: Simd>(&self, unit_bytes: usize, distance: usize) {
        for line in (0..unit_bytes * S::LANES).step_by(LINE_BYTES) {
            for block in self.blocks {
                prefetch(block.wrapping_add(self.unit * unit_bytes * S::LANES + distance + line).cast());
            }
        }
    }

    /// The scales and the offsets of one `half` of the present unit, such that a weight is `scale · code + offset`.
    #[inline(always)]
    pub(super) unsafe fn factors<S: Simd>(&self, half: usize) -> [[S; PANELS]; 2] {
        let group = self.unit * self.format.unit_groups + half;
        // SAFETY: the caller's cursor lies in its panels.
        unsafe {
            let scales = self.factor::<S>(self.format.scales, group);
            if let Some(place) = self.format.offsets {
                return [scales, self.factor::<S>(place, group)];
            }
            let mut offsets = scales;
            for offset in &mut offsets {
                *offset = *offset * S::splat(-f32::from(self.format.layout.centre));
            }
            [scales, offsets]
        }
    }

    #[inline(always)]
    unsafe fn factor<S: Simd>(&self, place: FactorPlace, group: usize) -> [S; PANELS] {
        let layout = &self.format.layout;
        let float = if layout.has_multipliers { 0 } else { group };
        // SAFETY: the caller's cursor lies in its panels.
        unsafe {
            let mut factors = [S::splat(0.0); PANELS];
            for (factor, block) in factors.iter_mut().zip(self.blocks) {
                *factor = match layout.float {
                    DType::F16 => S::load_f16(block.add((place.floats + 2 * float) * S::LANES)),
                    DType::BF16 => S::load_bf16(block.add((place.floats + 2 * float) * S::LANES)),
                    _ => S::load(block.add((place.floats + 4 * float) * S::LANES).cast()),
                };
            }
            if layout.has_multipliers {
                for (factor, block) in factors.iter_mut().zip(self.blocks) {
                    *factor = *factor * S::load_i8(block.add((place.multipliers + group) * S::LANES));
                }
            }
            factors
        }
    }
}
