//! An example of an NCCL profiler plugin.
