//! The sizes of a tensor's axes.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

/// The size of each axis, outermost first. Graphs use `Shape<Size>`, whose sizes may be symbolic.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape<S = usize>(SmallVec<[S; 4]>);

impl<S> Shape<S> {
    /// The shape of a scalar: no axes.
    pub fn scalar() -> Self {
        Self(SmallVec::new())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.len()
    }
}

impl Shape {
    /// The number of elements, saturating at `usize::MAX`.
    pub fn elements(&self) -> usize {
        self.iter().fold(1, |product, &size| product.saturating_mul(size))
    }
}

impl<S> Deref for Shape<S> {
    type Target = [S];

    fn deref(&self) -> &[S] {
        &self.0
    }
}

impl<S> DerefMut for Shape<S> {
    fn deref_mut(&mut self) -> &mut [S] {
        &mut self.0
    }
}

impl<S> FromIterator<S> for Shape<S> {
    fn from_iter<I: IntoIterator<Item = S>>(sizes: I) -> Self {
        Self(sizes.into_iter().collect())
    }
}

impl<S> IntoIterator for Shape<S> {
    type Item = S;
    type IntoIter = std::vec::IntoIter<S>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_vec().into_iter()
    }
}

impl<'a, S> IntoIterator for &'a Shape<S> {
    type Item = &'a S;
    type IntoIter = std::slice::Iter<'a, S>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<S, const RANK: usize> From<[S; RANK]> for Shape<S> {
    fn from(sizes: [S; RANK]) -> Self {
        sizes.into_iter().collect()
    }
}

impl<S> From<Vec<S>> for Shape<S> {
    fn from(sizes: Vec<S>) -> Self {
        sizes.into_iter().collect()
    }
}

impl<S: Clone> From<&[S]> for Shape<S> {
    fn from(sizes: &[S]) -> Self {
        sizes.iter().cloned().collect()
    }
}

impl<S: Clone> From<&Shape<S>> for Shape<S> {
    fn from(shape: &Shape<S>) -> Self {
        shape.clone()
    }
}

impl<S: PartialEq, const RANK: usize> PartialEq<[S; RANK]> for Shape<S> {
    fn eq(&self, other: &[S; RANK]) -> bool {
        **self == *other
    }
}

impl<S: fmt::Display> fmt::Display for Shape<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self.iter().map(S::to_string).collect();
        f.pad(&format!("[{}]", sizes.join(", ")))
    }
}

impl<S: fmt::Debug> fmt::Debug for Shape<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
