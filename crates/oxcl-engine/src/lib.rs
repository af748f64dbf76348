//! Internal to oxcl: the executors that run schedules, and the watchdog.
