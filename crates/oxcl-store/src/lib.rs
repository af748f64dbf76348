//! Internal to oxcl: the key-value store, and how ranks find each other.
