//! Indices in the style of NumPy, for host tensors and for the values of a graph.

use std::fmt;
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

/// What to take of one axis. Integers and ranges convert to it, and a negative position counts from the end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Index {
    /// One position. The axis is removed.
    At(i64),
    /// Positions at even distances. The ends are cut to the axis.
    Range {
        /// The first position.
        start: i64,
        /// The position before which it ends.
        end: i64,
        /// The distance, which is not zero.
        step: usize,
    },
    /// All of as many axes as the other indices leave: NumPy's `...`.
    Rest,
}

impl Index {
    /// Every `step`th position of `range`.
    pub fn step(range: impl Into<Self>, step: usize) -> Self {
        match range.into() {
            Self::Range { start, end, .. } => Self::Range { start, end, step },
            other => other,
        }
    }

    /// One index for each of `rank` axes, none of them [`Rest`](Self::Rest). `None` if there are too many, or a step is 0.
    pub fn for_each_axis(indices: &[Self], rank: usize) -> Option<Vec<Self>> {
        let rest = indices.iter().position(|index| *index == Self::Rest);
        let (before, after) = rest.map_or((indices, &[][..]), |rest| (&indices[..rest], &indices[rest + 1..]));
        let whole = vec![Self::from(..); rank.checked_sub(before.len() + after.len())?];
        let all = [before, &whole, after].concat();
        if all.iter().any(|index| matches!(index, Self::Rest | Self::Range { step: 0, .. })) { None } else { Some(all) }
    }

    fn between(start: i64, end: i64) -> Self {
        Self::Range { start, end, step: 1 }
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::At(position) => write!(f, "{position}"),
            Self::Range { start, end: i64::MAX, step: 1 } => write!(f, "{start}.."),
            Self::Range { start, end, step: 1 } => write!(f, "{start}..{end}"),
            Self::Range { start, end, step } => write!(f, "{:?} in steps of {step}", Self::between(start, end)),
            Self::Rest => f.write_str("…"),
        }
    }
}

impl From<RangeFull> for Index {
    fn from(_: RangeFull) -> Self {
        Self::between(0, i64::MAX)
    }
}

fn position(integer: impl TryInto<i64>) -> i64 {
    integer.try_into().unwrap_or(i64::MAX)
}

/// The end of a range whose last position is `last`.
fn after(last: impl TryInto<i64>) -> i64 {
    match position(last) {
        -1 => i64::MAX,
        last => last.saturating_add(1),
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Index {
            fn from(integer: $integer) -> Self {
                Self::At(position(integer))
            }
        }

        impl From<Range<$integer>> for Index {
            fn from(range: Range<$integer>) -> Self {
                Self::between(position(range.start), position(range.end))
            }
        }

        impl From<RangeFrom<$integer>> for Index {
            fn from(range: RangeFrom<$integer>) -> Self {
                Self::between(position(range.start), i64::MAX)
            }
        }

        impl From<RangeTo<$integer>> for Index {
            fn from(range: RangeTo<$integer>) -> Self {
                Self::between(0, position(range.end))
            }
        }

        impl From<RangeInclusive<$integer>> for Index {
            fn from(range: RangeInclusive<$integer>) -> Self {
                Self::between(position(*range.start()), after(*range.end()))
            }
        }

        impl From<RangeToInclusive<$integer>> for Index {
            fn from(range: RangeToInclusive<$integer>) -> Self {
                Self::between(0, after(range.end))
            }
        }
    )*};
}

integers!(i32, i64, usize);

/// The indices of the leading axes: one [`Index`], a tuple of up to six, or a `Vec`.
pub trait Indices {
    /// The indices in order.
    fn into_indices(self) -> Vec<Index>;
}

impl<T: Into<Index>> Indices for T {
    fn into_indices(self) -> Vec<Index> {
        vec![self.into()]
    }
}

impl Indices for Vec<Index> {
    fn into_indices(self) -> Vec<Index> {
        self
    }
}

macro_rules! tuples {
    ($(($($part:ident $position:tt),*)),*) => {$(
        impl<$($part: Into<Index>),*> Indices for ($($part,)*) {
            fn into_indices(self) -> Vec<Index> {
                vec![$(self.$position.into()),*]
            }
        }
    )*};
}

tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3), (A 0, B 1, C 2, D 3, E 4), (A 0, B 1, C 2, D 3, E 4, F 5));
