//! Internal to oxcl: the shim around libgloo, and its loader.
