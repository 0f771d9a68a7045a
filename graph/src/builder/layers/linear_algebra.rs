//! Determinants and inverses.

use crate::error::ensure;
use crate::{Algorithm, Result, Var};

impl Var<'_> {
    /// The determinant of each matrix in the last two axes.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 2], vec![1.0f32, 3.0, 2.0, 4.0])?);
    /// assert_eq!(x.determinant()?.fix_value()?, Tensor::scalar(-2.0f32));
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "det")]
    pub fn determinant(self) -> Result<Self> {
        self.check_is_square()?;
        self.builder.algorithm(Algorithm::Determinant, &[self], self.dtype(), &self.shape()[..self.rank() - 2])
    }

    /// The inverse of each matrix in the last two axes. That of a singular one is not finite.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([2, 2], vec![1.0f32, 3.0, 2.0, 4.0])?);
    /// assert_eq!(x.inverse()?.fix_value()?.to_vec::<f32>()?, [-2.0, 1.5, 1.0, -0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "inv")]
    pub fn inverse(self) -> Result<Self> {
        self.check_is_square()?;
        self.builder.algorithm(Algorithm::Inverse, &[self], self.dtype(), self.shape())
    }

    fn check_is_square(self) -> Result<()> {
        self.check_is_float("elimination")?;
        let is_square = self.rank() >= 2 && self.builder.assume_equal(self.size(-2)?, self.size(-1)?);
        ensure!(is_square, "the matrices {} are not square", self.display_shape());
        Ok(())
    }
}
