//! Gradients, losses, optimisers and checkpoints for ferrule graphs.
