//! The exported functions. Each file is a section of the header, under the first line of its comment.

mod collectives;
mod communicators;
mod device_api;
mod extensions;
mod general;
mod groups;
mod memory;
mod twins;
mod windows;
