//! Internal to oxcl: the CUDA driver, device memory and kernels.
