//! An example of an NCCL net plugin.
