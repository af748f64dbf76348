//! Opens a shared library, from a file or from bytes.

pub use imp::{open, open_bytes};

#[cfg(target_os = "linux")]
mod imp {
    use std::error::Error;
    use std::fs::File;
    use std::io::Write;
    use std::os::fd::{AsRawFd, FromRawFd};
    use std::path::Path;

    use libloading::os::unix::Library;

    /// PyTorch has a Gloo of another age built in. If that one is visible to all, ours must look at itself
    /// first. That is not the rule, because it also hides a program's own allocator and sanitizer.
    fn isolation() -> i32 {
        // SAFETY: the symbol, `gloo::Context::closeConnections`, is only looked for.
        let has_rival = unsafe { Library::this().get::<*const ()>("_ZN4gloo7Context16closeConnectionsEv") };
        #[cfg(target_env = "gnu")]
        if has_rival.is_ok() {
            return libc::RTLD_DEEPBIND;
        }
        drop(has_rival);
        0
    }

    pub fn open(path: &Path) -> Result<libloading::Library, String> {
        // Binding everything now keeps out a Gloo that is loaded later.
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | isolation();
        // SAFETY: it is our own shim, or one that the user vouches for by naming it.
        let opened = unsafe { Library::open(Some(path), flags) };
        opened.map(Into::into).map_err(|error| error.source().unwrap_or(&error).to_string())
    }

    pub fn open_bytes(bytes: &[u8]) -> Result<libloading::Library, String> {
        // SAFETY: the name is a C string, and a descriptor that comes back is new.
        let file = match unsafe { libc::memfd_create(c"oxcl-gloo-shim".as_ptr(), libc::MFD_CLOEXEC) } {
            -1 => Err(std::io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
        };
        let file =
            file.and_then(|mut file| file.write_all(bytes).map(|()| file)).map_err(|e| e.to_string())?;
        let library = open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?;
        // The loader knows libraries by their paths, so this one must not come to mean another file.
        std::mem::forget(file);
        Ok(library)
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    pub fn open(_: &std::path::Path) -> Result<libloading::Library, String> {
        open_bytes(&[])
    }

    pub fn open_bytes(_: &[u8]) -> Result<libloading::Library, String> {
        Err("oxcl drives Gloo on Linux only".to_owned())
    }
}
