//! Internal to oxcl: tuner files and tuner plugins.
