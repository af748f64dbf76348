//! Internal to oxcl: verdicts and reports from the dumps of a job.
