//! Runs schedules on device memory.
