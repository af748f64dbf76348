//! `oxcl analyze`.

#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn execute(self, _out: &mut impl std::io::Write) -> crate::Result {
        Ok(())
    }
}
