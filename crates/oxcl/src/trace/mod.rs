//! What this process records about its calls.
