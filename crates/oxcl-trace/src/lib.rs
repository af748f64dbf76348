//! Internal to oxcl: records of calls.
