//! Rules and tuners that choose how calls run.
