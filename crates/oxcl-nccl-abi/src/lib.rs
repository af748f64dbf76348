//! The stand-in for libnccl.so.2.
