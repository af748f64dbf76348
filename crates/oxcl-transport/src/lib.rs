//! Internal to oxcl: links between two ranks.
