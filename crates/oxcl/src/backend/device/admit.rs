//! What a call on device memory must satisfy before it is numbered.

use oxcl_cuda::Device;
use oxcl_engine::Context;
use oxcl_engine::device::Admitted;

use super::{device_for, stream_on};
use crate::builder::Origin;
use crate::call::Request;
use crate::{Error, Memory, Result};

/// The stream of a call on device memory, or why this rank cannot make the call. Any thread may ask.
#[inline]
pub(crate) fn admit(context: &Context, origin: &Origin, request: &Request<'_>) -> Result<Admitted> {
    let Request { input, output, spec, .. } = *request;
    let Memory::Device { stream } = input.memory else {
        return Err(Error::invalid("the buffers are not in device memory"));
    };
    let used = [
        ("input", Some(input.data as u64).filter(|_| input.count > 0), input.gpu),
        ("output", Some(output.data as u64).filter(|_| output.count > 0), output.gpu),
        ("factor", spec.options.factor_at, None),
    ];
    let mut found: Option<(&str, u64, &'static Device)> = None;
    for (name, address, gpu) in used {
        let Some(address) = address.filter(|&address| found.is_none_or(|(_, known, _)| known != address))
        else {
            continue;
        };
        let holder = gpu.map_or_else(|| Device::holding(address), |gpu| Device::open(gpu.into()).map(Some));
        let Some(device) = holder? else {
            return Err(Error::invalid(format!("the {name}, at {address:#x}, is not in any GPU's memory")));
        };
        let (first, _, other) = *found.get_or_insert((name, address, device));
        if other.ordinal() != device.ordinal() {
            return Err(Error::invalid(format!("the {first} is on {other:?}, but the {name} on {device:?}")));
        }
        if !address.is_multiple_of(input.dtype.size() as u64) {
            return Err(Error::invalid(format!(
                "the {name}, at {address:#x}, is not aligned for {}",
                input.dtype
            )));
        }
    }
    let own = context.device().filter(|_| request.is_in_stream());
    let device = match (found, own) {
        (Some((.., found)), Some(own)) if found.ordinal() != own.ordinal() => {
            return Err(Error::invalid(format!(
                "the buffers are on {found:?}, but this communicator's collectives run on {own:?}"
            )));
        }
        (Some((.., device)), _) | (None, Some(device)) => device,
        (None, None) => device_for([input.data.cast_const(), output.data], origin)?,
    };
    // SAFETY: whoever made the buffer vouches for its stream.
    Admitted::new(unsafe { stream_on(device, stream) })
}
