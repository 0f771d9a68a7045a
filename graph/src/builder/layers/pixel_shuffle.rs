//! Moving elements between the channels and the spatial axes: the pixel shuffle and its inverse.

use crate::error::ensure;
use crate::{Result, Size, Var, shape};

/// How the channel axis splits into the larger image's channel and the position in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockOrder {
    /// `[channel, row, column]`, as in a pixel shuffle.
    ChannelsFirst,
    /// `[row, column, channel]`.
    BlocksFirst,
}

impl Var<'_> {
    /// Turns `[batch, channels·block², height, width]` into `[batch, channels, height·block, width·block]`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([1, 4, 1, 1], vec![1, 2, 3, 4])?);
    /// let image = x.depth_to_space(2, BlockOrder::ChannelsFirst)?;
    /// assert_eq!(image.fix_value()?, Tensor::new([1, 1, 2, 2], vec![1, 2, 3, 4])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "pixel_shuffle")]
    pub fn depth_to_space(self, block: usize, order: BlockOrder) -> Result<Self> {
        let [batch, depth, height, width] = self.image_shape()?;
        let channels = depth / (Size::from(block) * block);
        let (split, axes) = match order {
            BlockOrder::ChannelsFirst => (shape![batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]),
            BlockOrder::BlocksFirst => (shape![batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]),
        };
        self.reshape(split)?.permute(&axes)?.reshape([batch, channels, height * block, width * block])
    }

    /// The inverse of [`depth_to_space`](Self::depth_to_space).
    pub fn space_to_depth(self, block: usize, order: BlockOrder) -> Result<Self> {
        let [batch, channels, height, width] = self.image_shape()?;
        let rows = height / block;
        let columns = width / block;
        let axes = match order {
            BlockOrder::ChannelsFirst => [0, 1, 3, 5, 2, 4],
            BlockOrder::BlocksFirst => [0, 3, 5, 1, 2, 4],
        };
        let blocks = self.reshape(shape![batch, channels, rows, block, columns, block])?;
        blocks.permute(&axes)?.reshape([batch, channels * block * block, rows, columns])
    }

    fn image_shape(self) -> Result<[Size; 4]> {
        ensure!(self.rank() == 4, "{} is not a batch, channels, a height and a width", self.display_shape());
        let shape = self.shape();
        Ok(std::array::from_fn(|axis| shape[axis].clone()))
    }
}
