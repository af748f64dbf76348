//! The `oxcl` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    oxcl_cli::main(std::env::args_os()).into()
}
