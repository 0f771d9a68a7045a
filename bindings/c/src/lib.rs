//! ferrule's C interface.
