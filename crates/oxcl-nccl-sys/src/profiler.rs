//! The C interface of NCCL's profiler plugins.
