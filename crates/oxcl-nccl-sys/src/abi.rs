//! The C types that only a library in NCCL's place needs.
