//! The C interface of NCCL's tuner plugins.
