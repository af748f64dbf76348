//! Internal to oxcl: NCCL's C types, and how its library is found.
