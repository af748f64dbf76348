//! An example of an NCCL tuner plugin.
