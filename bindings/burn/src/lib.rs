//! ferrule as a backend for Burn.
