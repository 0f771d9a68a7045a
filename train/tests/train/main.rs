//! Gradients and trainers, run on the reference interpreter.

mod gradients;
mod trainers;
