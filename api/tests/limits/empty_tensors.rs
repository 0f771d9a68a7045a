//! A tensor without elements takes no memory, so nothing bounds its other sizes. They must size no loop or allocation.

use ferrule_api::Budget;

use super::*;

/// Convolves an image without channels, within a budget.
fn convolve(output_channels: usize, window: Window) -> Result<Tensor> {
    let g = Builder::new();
    let x = Tensor::zeros(DType::F32, [1, 0, 1, 1])?;
    let weights = g.constant(Tensor::zeros(DType::F32, [output_channels, 0, window.size, 1])?);
    g.output("y", g.input("x", DType::F32, x.shape())?.conv(weights, &[window, Window::new(1)], 1)?)?;
    let session = session("cpu", g.finish(), |options| options.budget = Some(Budget::new(1 << 24)))?;
    Ok(session.run([("x", x)])?.into_vec().remove(0))
}

#[test]
fn a_convolution_without_channels_walks_no_padding_and_no_taps() {
    const FAR: usize = (1 << 31) - 1;
    for window in [Window::new(1).padded(FAR, 0).strided(FAR), Window::new(FAR).padded(FAR, 0)] {
        assert_eq!(convolve(3, window).unwrap(), Tensor::zeros(DType::F32, [1, 3, 2, 1]).unwrap());
    }
}

#[test]
fn weights_without_elements_are_not_packed() -> Result<()> {
    let g = Builder::new();
    let x = Tensor::zeros(DType::F32, [0, 0, 1 << 20, 1 << 20])?;
    let weights = g.constant(Tensor::zeros(DType::F32, [0, 2, 1 << 20, 1 << 20])?);
    let windows = [0, 1].map(|_| Window::new(1 << 20).strided(2));
    g.output("y", g.input("x", DType::F32, x.shape())?.conv_transpose(weights, &windows, 1)?)?;
    assert!(session("cpu", g.finish(), |_| ())?.run([("x", x)])?[0].is_empty());
    Ok(())
}

#[test]
fn output_channels_without_weights_are_an_error_and_no_abort() {
    assert_eq!(kind(convolve(1 << 40, Window::new(1))), Some(ErrorKind::OverBudget));
}
