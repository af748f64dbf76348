//! Reads an `ncclConfig_t` of any release, and says what it means as hints.

use std::ffi::{c_int, c_uint};

use oxcl_core::MAX_CHANNELS;
use oxcl_core::settings::{self, Hints};
use oxcl_nccl_sys::abi::OwnedConfig;
use oxcl_nccl_sys::{Config, Version};

use crate::outcome::{Result, invalid};

/// The start of each structure that has an initializer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Head {
    pub size: usize,
    pub magic: c_uint,
    pub version: Version,
}

/// What a new communicator takes from its configuration.
pub struct Options {
    pub blocking: bool,
    pub hints: Vec<(String, String)>,
}

/// The settings of this process, as a new communicator would get them.
pub fn settings() -> Result<settings::Config> {
    Ok(settings::Config::capture(&Hints::default())?)
}

fn set(value: c_int) -> Option<c_int> {
    (value != Config::UNSET).then_some(value)
}

impl Options {
    /// `inherited` is whether the communicator blocks if `config` is null.
    ///
    /// # Safety
    /// `config` is null, or as long as its `size` says.
    pub unsafe fn read(config: *const Config, inherited: bool) -> Result<Self> {
        let mut options = Self { blocking: inherited, hints: Vec::new() };
        if !config.is_null() {
            // SAFETY: the caller's promise.
            options = unsafe { Self::of(config) }?;
        }
        // A setting that is wrong is reported by joining, which also tells the other ranks.
        let overruled = settings().ok().and_then(|settings| settings.get(&settings::COMM_BLOCKING));
        Ok(Self { blocking: overruled.unwrap_or(options.blocking), ..options })
    }

    unsafe fn of(theirs: *const Config) -> Result<Self> {
        // SAFETY: every release has the head.
        let head = unsafe { theirs.cast::<Head>().read() };
        if head.magic != Config::INITIAL.magic || head.size < size_of::<Head>() {
            return Err(invalid("the ncclConfig_t was not initialized with NCCL_CONFIG_INITIALIZER"));
        }
        let mut config = Config::INITIAL;
        // SAFETY: both have that many bytes, and the caller vouches for the strings.
        let owned = unsafe {
            (&raw mut config).cast::<u8>().copy_from(theirs.cast(), head.size.min(size_of::<Config>()));
            OwnedConfig::copy(config)
        };
        let blocking = match set(config.blocking) {
            None | Some(1) => true,
            Some(0) => false,
            Some(other) => return Err(invalid(format!("blocking is {other}, and must be 0 or 1"))),
        };
        let known = owned.get();
        let (least, most) = (set(known.min_ctas), set(known.max_ctas));
        if least.unwrap_or(1) < 1 || least.unwrap_or(1) > most.unwrap_or(c_int::MAX) {
            return Err(invalid("minCTAs and maxCTAs must be positive, and in that order"));
        }
        let text = |text: &Option<std::ffi::CString>| text.as_ref().map(|text| text.to_string_lossy().into());
        let hints = [
            (&settings::CHANNELS.spec, most.map(|most| (most as usize).min(MAX_CHANNELS).to_string())),
            (
                &settings::TRAFFIC_CLASS.spec,
                (known.traffic_class >= 0).then(|| known.traffic_class.to_string()),
            ),
            (&settings::NET.spec, text(&owned.net_name)),
            (&settings::NAME.spec, text(&owned.comm_name)),
            (&settings::NCCL_CONFIG.spec, Some(owned.to_string()).filter(|text| !text.is_empty())),
        ];
        let hints: Vec<_> =
            hints.into_iter().filter_map(|(spec, value)| Some((spec.hint.to_owned(), value?))).collect();
        hints.iter().try_for_each(|(key, value)| Hints::default().set(key, value))?;
        Ok(Self { blocking, hints })
    }
}
