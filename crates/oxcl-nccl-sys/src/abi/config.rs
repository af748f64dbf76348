//! The options of an `ncclConfig_t` as text, which is how a hint carries them to NCCL.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{fmt, ptr};

use crate::Config;

type Field = fn(&mut Config) -> &mut c_int;

/// Each number's name in C, and the first release that has it. `blocking` is never passed on.
const NUMBERS: [(&str, c_int, Field); 11] = [
    ("cgaClusterSize", 21700, |config| &mut config.cga_cluster_size),
    ("minCTAs", 21700, |config| &mut config.min_ctas),
    ("maxCTAs", 21700, |config| &mut config.max_ctas),
    ("splitShare", 21700, |config| &mut config.split_share),
    ("trafficClass", 22500, |config| &mut config.traffic_class),
    ("collnetEnable", 22700, |config| &mut config.collnet_enable),
    ("CTAPolicy", 22700, |config| &mut config.cta_policy),
    ("shrinkShare", 22700, |config| &mut config.shrink_share),
    ("nvlsCTAs", 22700, |config| &mut config.nvls_ctas),
    ("nChannelsPerNetPeer", 22800, |config| &mut config.channels_per_net_peer),
    ("nvlinkCentricSched", 22800, |config| &mut config.nvlink_centric_sched),
];

/// A [`Config`] that owns its strings. As text, it reads `maxCTAs=8,netName=Socket`.
#[derive(Debug)]
pub struct OwnedConfig {
    numbers: [c_int; NUMBERS.len()],
    /// `netName`
    pub net_name: Option<CString>,
    /// `commName`
    pub comm_name: Option<CString>,
}

impl OwnedConfig {
    /// Copies the options that the release of `config` has.
    ///
    /// # Safety
    /// The strings among them are null or valid.
    pub unsafe fn copy(mut config: Config) -> Self {
        let version = config.version.0;
        let text = |text: *const c_char, since| {
            // SAFETY: the caller's promise.
            (version >= since && !text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.into())
        };
        Self {
            net_name: text(config.net_name, 21700),
            comm_name: text(config.comm_name, 22700),
            numbers: NUMBERS
                .map(|(_, since, field)| if version >= since { *field(&mut config) } else { Config::UNSET }),
        }
    }

    /// Reads a comma list of `field=value`. A `commName` comes last, and may hold commas.
    pub fn parse(text: &str) -> Result<Self, String> {
        let string = |text: &str| CString::new(text).map_err(|_| "a name holds a zero byte".to_owned());
        let (list, name) =
            text.split_once("commName=").map_or((text, None), |(list, name)| (list, Some(name)));
        let comm_name = name.map(string).transpose()?;
        let mut config = Self { numbers: [Config::UNSET; _], net_name: None, comm_name };
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (key, value) = item.split_once('=').ok_or_else(|| format!("{item:?} is not field=value"))?;
            if let Some(at) = NUMBERS.iter().position(|(name, ..)| *name == key) {
                config.numbers[at] = value.parse().map_err(|_| format!("{key} must be a whole number"))?;
            } else if key == "netName" {
                config.net_name = Some(string(value)?);
            } else {
                let known = NUMBERS.map(|(name, ..)| name).join(", ");
                return Err(format!("{key:?} is none of {known}, netName and commName"));
            }
        }
        Ok(config)
    }

    /// The C structure, whose strings last as long as `self`.
    pub fn get(&self) -> Config {
        let pointer = |text: &Option<CString>| text.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        let mut config = Config {
            net_name: pointer(&self.net_name),
            comm_name: pointer(&self.comm_name),
            ..Config::INITIAL
        };
        for ((.., field), value) in NUMBERS.iter().zip(self.numbers) {
            *field(&mut config) = value;
        }
        config
    }
}

impl fmt::Display for OwnedConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = NUMBERS.iter().zip(self.numbers).filter(|&(_, value)| value != Config::UNSET);
        let mut items: Vec<_> = numbers.map(|((name, ..), value)| format!("{name}={value}")).collect();
        for (name, value) in [("netName", &self.net_name), ("commName", &self.comm_name)] {
            items.extend(value.iter().map(|value| format!("{name}={}", value.to_string_lossy())));
        }
        f.write_str(&items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;

    #[test]
    fn text_comes_back_less_what_the_release_lacks() {
        let text = "maxCTAs=8,nvlsCTAs=2,netName=Socket,commName=a,b=c";
        let owned = OwnedConfig::parse(text).unwrap();
        assert_eq!((owned.get().max_ctas, owned.get().min_ctas), (8, Config::UNSET));
        // SAFETY: `owned` holds the strings.
        let copy =
            |version| unsafe { OwnedConfig::copy(Config { version: Version(version), ..owned.get() }) };
        assert_eq!(copy(22809).to_string(), text);
        assert_eq!(copy(22600).to_string(), "maxCTAs=8,netName=Socket");
        assert!(OwnedConfig::parse("blocking=0").unwrap_err().contains("\"blocking\" is none of"));
    }
}
