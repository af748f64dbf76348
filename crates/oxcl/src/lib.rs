//! Collective communication for distributed training, on CPUs and GPUs.
