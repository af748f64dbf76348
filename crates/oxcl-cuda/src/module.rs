//! The compiled kernels: loading them, and the shapes in which they fill a GPU.

use std::ffi::CString;
use std::ptr;

use oxcl_core::{DataType, Result};

use crate::driver::{Handle, cuda};
use crate::{Current, THREADS};

pub(crate) const PTX: &str = concat!(include_str!("../kernels/kernels.ptx"), "\0");

/// The kernels that reduce, and how many blocks of each fit a multiprocessor.
const TYPED: [(&str, u32); 7] = [
    ("oxcl_int8", 4),
    ("oxcl_int32", 4),
    ("oxcl_int64", 4),
    ("oxcl_float8", 2),
    ("oxcl_float16", 3),
    ("oxcl_float32", 4),
    ("oxcl_float64", 4),
];

fn typed(dtype: DataType) -> usize {
    match (dtype.is_float(), dtype.size()) {
        (false, 1) => 0,
        (false, 4) => 1,
        (false, _) => 2,
        (true, size) => 3 + size.ilog2() as usize,
    }
}

/// A kernel whose threads stride through their data, 16 bytes at a time.
#[derive(Clone, Copy)]
pub(crate) struct Strider {
    pub handle: Handle,
    /// How many blocks of [`THREADS`] the GPU runs at once.
    fit: u32,
}

impl Strider {
    /// Blocks and threads for ranges of these lengths in bytes. With 0 `blocks`, the amount of work chooses.
    pub fn shape(&self, blocks: u32, threads: u32, lengths: impl IntoIterator<Item = u64>) -> [u32; 2] {
        let wanted: u64 = lengths.into_iter().map(|bytes| bytes.div_ceil(16 * u64::from(threads))).sum();
        let chosen = wanted.min((self.fit * (THREADS / threads)).into()).max(1) as u32;
        [if blocks == 0 { chosen } else { blocks }, threads]
    }
}

/// The functions of the module.
pub(crate) struct Kernels {
    pub copy: Strider,
    reduce: Vec<Strider>,
    joint: Vec<Strider>,
    pub settle: Handle,
    pub scatter: Handle,
    pub unpack: Handle,
    pub copy_as_told: Handle,
}

impl Kernels {
    pub fn load(current: &Current) -> Result<Self> {
        let (driver, mut module) = (current.device.driver, ptr::null_mut());
        // SAFETY: `PTX` is a C string. The module is never unloaded.
        unsafe { cuda!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let find = |name: &str| -> Result<Handle> {
            let (name, mut function) = (CString::new(name).unwrap_or_default(), ptr::null_mut());
            // SAFETY: the name is a C string, and both are valid places for the answers.
            unsafe {
                cuda!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
                // Asking about a function makes a lazy driver load it now, and not at its first launch.
                cuda!(driver, cuFuncGetAttribute(&mut 0, 0, function))?;
            }
            Ok(function)
        };
        let strider = |name: &str, each: u32| {
            find(name).map(|handle| Strider { handle, fit: current.device.multiprocessors * each })
        };
        let family = |suffix: &str| -> Result<_> {
            TYPED.iter().map(|(name, each)| strider(&format!("{name}{suffix}"), *each)).collect()
        };
        Ok(Self {
            copy: strider("oxcl_copy", 4)?,
            reduce: family("")?,
            joint: family("_joint")?,
            settle: find("oxcl_settle")?,
            scatter: find("oxcl_scatter")?,
            unpack: find("oxcl_unpack")?,
            copy_as_told: find("oxcl_copy_as_told")?,
        })
    }

    /// The one that runs steps on this type.
    pub fn reduce(&self, dtype: DataType) -> Strider {
        self.reduce[typed(dtype)]
    }

    /// The one that runs a joint call on this type.
    pub fn joint(&self, dtype: DataType) -> Strider {
        self.joint[typed(dtype)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::joint::{JointArgument, Part};
    use crate::launch::Launch;

    #[test]
    fn the_ptx_has_every_kernel_with_our_argument() {
        let others = [("oxcl_copy", size_of::<Launch>()), ("oxcl_settle", size_of::<Part>())];
        let typed = TYPED.iter().flat_map(|(name, _)| {
            [(name.to_string(), size_of::<Launch>()), (format!("{name}_joint"), size_of::<JointArgument>())]
        });
        for (name, bytes) in typed.chain(others.map(|(name, bytes)| (name.to_owned(), bytes))) {
            assert!(PTX.contains(&format!(".align 16 .b8 {name}_param_0[{bytes}]")), "{name}");
        }
    }

    #[test]
    fn the_ptx_neither_fuses_nor_flushes() {
        assert!(PTX.contains("add.rn.f32") && PTX.contains("div.rn.f32"));
        for instruction in ["fma.", "mad.rn", ".ftz", ".approx", "add.f32", "mul.f32", "add.f64", "mul.f64"] {
            assert!(!PTX.contains(instruction), "{instruction}");
        }
    }
}
