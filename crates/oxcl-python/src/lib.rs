//! `oxcl._native`, the extension module under the Python package. It is internal, and only translates.
//!
//! The package finds where an array or tensor lies, and hands that over as a [`region`]. No thread of the
//! engine ever needs the interpreter; [`gil`] says how.

mod call;
mod communicator;
mod element;
mod error;
mod export;
mod gil;
mod handle;
mod process;
mod region;
mod store;
mod trace;
mod tuning;
mod window;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        call::Options,
        communicator::Communicator,
        element::Element,
        export::{buffer_address, describe_dlpack},
        handle::{Finished, Handle},
        process::{
            build_info, clear_training, current_training, main, set_field, set_job, set_step, unique_id,
        },
        trace::{count_communicators, dump_all, lookup, time_gpu_calls, trace_of, write_dump},
        tuning::{Tuning, algorithms, unload_tuner_file},
        window::Window,
    };

    #[pymodule_export]
    const VERSION: &str = oxcl::VERSION;

    #[pymodule_init]
    fn init() {
        oxcl::trace::print_log();
    }
}
