//! The C interface of NCCL's net plugins.
