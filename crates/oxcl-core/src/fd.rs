//! File descriptors, which is how memory passes between processes.
//!
//! Windows has none. There the same names are types without values, so that code which hands descriptors on
//! needs no second version.

#[cfg(unix)]
pub use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

#[cfg(not(unix))]
pub use self::absent::*;

#[cfg(not(unix))]
#[allow(missing_docs, unsafe_code, clippy::missing_safety_doc)]
mod absent {
    use std::convert::Infallible;
    use std::ffi::c_int;

    #[derive(Debug)]
    pub struct OwnedFd(Infallible);

    #[derive(Debug, Clone, Copy)]
    pub struct BorrowedFd<'a>(&'a OwnedFd);

    pub trait AsFd {
        fn as_fd(&self) -> BorrowedFd<'_>;
    }

    pub trait AsRawFd: AsFd {
        fn as_raw_fd(&self) -> c_int {
            match self.as_fd().0.0 {}
        }
    }

    pub trait FromRawFd: Sized {
        unsafe fn from_raw_fd(_: c_int) -> Self {
            unreachable!("the caller vouches for an open descriptor, and there is none")
        }
    }

    impl AsFd for OwnedFd {
        fn as_fd(&self) -> BorrowedFd<'_> {
            BorrowedFd(self)
        }
    }

    impl AsFd for BorrowedFd<'_> {
        fn as_fd(&self) -> BorrowedFd<'_> {
            *self
        }
    }

    impl<T: AsFd> AsFd for &T {
        fn as_fd(&self) -> BorrowedFd<'_> {
            T::as_fd(self)
        }
    }

    impl<T: AsFd> AsRawFd for T {}

    impl FromRawFd for OwnedFd {}
}
