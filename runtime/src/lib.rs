//! The backend trait, sessions, partitioning, memory plans and profiles.
