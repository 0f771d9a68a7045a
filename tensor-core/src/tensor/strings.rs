//! Tensors of strings. Their bytes are a `u64` for the end of each string, and then the text of all.

use std::hash::{DefaultHasher, Hasher};

use super::{Backing, Tensor};
use crate::{DType, Error, HostBuffer, Result, Scalar, Shape};

const END_BYTES: usize = size_of::<u64>();

impl Tensor {
    /// A tensor of [`DType::String`], with these elements in row-major order.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let words = Tensor::from_strings([2, 2], ["a", "", "ß", "four"])?;
    /// assert_eq!(words.i((.., 0))?.strings()?.collect::<Vec<_>>(), ["a", "ß"]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_strings<Text: AsRef<str>>(
        shape: impl Into<Shape>,
        strings: impl IntoIterator<Item = Text, IntoIter: Clone>,
    ) -> Result<Self> {
        let shape = shape.into();
        let strings = strings.into_iter();
        let (count, text_len) =
            strings.clone().fold((0, 0), |(count, len), text| (count + 1, len + text.as_ref().len()));
        if count != shape.elements() {
            return Err(Error::Reshape { from: [count].into(), to: shape });
        }
        let mut buffer = HostBuffer::zeroed(Self::bytes_needed(DType::String, &shape)? + text_len)?;
        let (ends, all) = buffer.split_at_mut(count * END_BYTES);
        let mut filled = 0;
        for (end, text) in ends.chunks_exact_mut(END_BYTES).zip(strings) {
            let text = text.as_ref().as_bytes();
            all[filled..][..text.len()].copy_from_slice(text);
            filled += text.len();
            end.copy_from_slice(&(filled as u64).to_le_bytes());
        }
        let backing = Backing::Heap { _charge: std::mem::take(&mut buffer.charge) };
        Ok(Self { dtype: DType::String, shape, bytes: buffer.into(), backing })
    }

    /// The elements of a tensor of strings, in row-major order.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str> + Clone> {
        if self.dtype != DType::String {
            return Err(Error::Type { wanted: DType::String, actual: self.dtype });
        }
        Ok((0..self.len()).map(|index| self.string_at(index)))
    }

    /// Element number `index` of a tensor of strings.
    ///
    /// # Panics
    /// If the tensor has no such element, or holds another type.
    pub fn string_at(&self, index: usize) -> &str {
        assert!(self.dtype == DType::String && index < self.len());
        // Only a mapped file that has been changed fails here, which its tensors report elsewhere.
        string_in(&self.bytes, self.len(), index).unwrap_or_default()
    }

    /// What [`at`](Self::at) gives for a string.
    pub(super) fn string_hash(&self, index: usize) -> Scalar {
        let mut hasher = DefaultHasher::new();
        hasher.write(self.string_at(index).as_bytes());
        Scalar::Uint(hasher.finish())
    }

    /// Each number in the fewest digits that give it back.
    pub(super) fn formatted(&self) -> Result<Self> {
        let text = |value: Scalar| match value {
            Scalar::Float(f64::INFINITY) => "INF".into(),
            Scalar::Float(f64::NEG_INFINITY) => "-INF".into(),
            Scalar::Float(x) if self.dtype == DType::F64 => x.to_string(),
            Scalar::Float(x) => (x as f32).to_string(),
            Scalar::Bool(truth) => u8::from(truth).to_string(),
            integer => integer.to_string(),
        };
        Self::from_strings(&self.shape, self.scalars().map(text).collect::<Vec<String>>())
    }

    /// The number that each string spells.
    pub(super) fn parsed(&self, dtype: DType) -> Result<Self> {
        let number = |text: &str| {
            let integer = text.parse().map(Scalar::Int).or_else(|_| text.parse().map(Scalar::Uint));
            let number = integer.or_else(|_| text.parse().map(Scalar::Float));
            number.map_err(|_| Error::NotANumber { text: text.into(), dtype })
        };
        let numbers = self.strings()?.map(|text| number(text.trim())).collect::<Result<Vec<_>>>()?;
        Self::from_fn(dtype, &self.shape, |index| numbers[index])
    }
}

/// Fails unless `bytes` are exactly `count` strings.
pub(super) fn check(bytes: &[u8], count: usize) -> Result<()> {
    let text_len = (0..count).try_fold(0, |len, index| Some(len + string_in(bytes, count, index)?.len()));
    if text_len.map(|len| count * END_BYTES + len) == Some(bytes.len()) {
        Ok(())
    } else {
        Err(Error::NotStrings { count })
    }
}

fn string_in(bytes: &[u8], count: usize, index: usize) -> Option<&str> {
    let (ends, all) = bytes.split_at_checked(count * END_BYTES)?;
    let end = |index: usize| u64::from_le_bytes(ends.as_chunks().0[index]) as usize;
    std::str::from_utf8(all.get(index.checked_sub(1).map_or(0, end)..end(index))?).ok()
}
