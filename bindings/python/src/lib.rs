//! ferrule for Python.
