//! The runtime through its public interface, as one test program.

mod modules;
mod sessions;
mod variants;
