//! `oxcl explain`: what would run a call, and what chose that.

use std::io::Write;
use std::path::PathBuf;

use oxcl::{OpKind, hints, tuning};

use crate::simulate::{Situation, title};
use crate::{Failure, Result, count_up_to};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    situation: Situation,
    /// For calls that reduce
    #[arg(long = "op", value_name = "REDUCTION", default_value = "sum")]
    reduction: OpKind,
    /// How many collectives are in the call's group (numPipeOps)
    #[arg(long, value_name = "N", default_value = "1", value_parser = count_up_to::<{ i32::MAX as usize }>)]
    grouped: usize,
    /// The call is persistent, or its buffers are registered (regBuff)
    #[arg(long)]
    registered: bool,
    /// A tuner file, in place of any that the variables name
    #[arg(long)]
    file: Option<PathBuf>,
    /// A global hint; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    hint: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, out: &mut impl Write) -> Result {
        let mut query = self.situation.query()?.op(self.reduction);
        (query.grouped, query.registered) = (self.grouped, self.registered);
        for hint in &self.hint {
            let mistake = || Failure::Usage(format!("--hint {hint}: expected KEY=VALUE"));
            let (key, value) = hint.split_once('=').ok_or_else(mistake)?;
            hints::set(key, value)?;
        }
        self.file.map(tuning::load_file).transpose()?;
        let explanation = tuning::explain(&query)?;
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&explanation).map_err(std::io::Error::from)?)?;
        } else {
            writeln!(out, "{}\n{explanation}", title(&query))?;
        }
        Ok(())
    }
}
