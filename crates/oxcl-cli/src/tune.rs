//! `oxcl tune`.

#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn execute(
        self,
        _own_command: &[std::ffi::OsString],
        _args: &[std::ffi::OsString],
        _out: &mut impl std::io::Write,
    ) -> crate::Result {
        Ok(())
    }
}
