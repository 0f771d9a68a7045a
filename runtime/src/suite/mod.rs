//! Holds a backend to the interpreter.
