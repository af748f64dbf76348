//! `oxcl analyze`: gathers dumps from files and ranks, and shows the verdict.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use oxcl_analyze::{Input, Options};
use oxcl_core::Error;
use oxcl_core::settings::{self, Config, Hints, parse};

use crate::{Failure, Result, log};

#[derive(clap::Args)]
pub struct Args {
    /// Folders of dumps, single dumps, or the HOST:PORT or PORT of any rank of a running job
    /// [default: OXCL_TRACE_DIR and OXCL_SERVE]
    #[arg(value_name = "DIR_OR_ADDRESS")]
    sources: Vec<PathBuf>,
    /// Print the verdict as one JSON object
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write all ranks' calls as one timeline, for Perfetto
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Also write the dumps in the form that PyTorch's torchfrtrace reads
    #[arg(long, value_name = "DIR")]
    flight_recorder: Option<PathBuf>,
    /// The job to judge, by the start of its id [default: the one that began last]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// How long ranks must have made no progress to count as stuck
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds, default_value = "10")]
    stuck_after: Duration,
    /// Ask running ranks for new dumps first, even if no dump shows that there are any
    #[arg(long)]
    refresh: bool,
    /// Also ask the job's other hosts, at the addresses that the given rank reports
    #[arg(long)]
    follow: bool,
}

enum Source {
    Path(PathBuf),
    /// The addresses of one name.
    Rank(Vec<SocketAddr>),
}

impl Source {
    fn parse(word: &Path) -> Result<Self> {
        let text = word.to_string_lossy();
        let (host, port) = text.rsplit_once(':').unwrap_or(("", &text));
        match port.parse::<u16>() {
            Ok(port) if !word.exists() && !host.contains(['/', '\\']) => {
                let host = if host.is_empty() { "127.0.0.1" } else { host.trim_matches(['[', ']']) };
                let found = (host, port).to_socket_addrs();
                Ok(Self::Rank(
                    found.map_err(|error| Error::system(format!("look up {host}"), &error))?.collect(),
                ))
            }
            _ => Ok(Self::Path(word.to_owned())),
        }
    }
}

fn save(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result {
    let saved = File::create(path)
        .map(BufWriter::new)
        .and_then(|mut file| write(&mut file).and_then(|()| file.flush()));
    Ok(saved.map_err(|error| Error::system(format!("write {}", path.display()), &error))?)
}

impl Args {
    fn sources(&self, config: &Config) -> Result<Vec<Source>> {
        if !self.sources.is_empty() {
            return self.sources.iter().map(|word| Source::parse(word)).collect();
        }
        let folder = config.get(&settings::TRACE_DIR).map(|folder| Source::Path(folder.into()));
        let rank = config.get(&settings::SERVE).map(|address| Source::Rank(vec![address]));
        match Vec::from_iter(folder.into_iter().chain(rank)) {
            none if none.is_empty() => Err(Failure::Usage(
                "give a folder of dumps or a rank's address, or set OXCL_TRACE_DIR or OXCL_SERVE as for the job".into(),
            )),
            sources => Ok(sources),
        }
    }

    fn read(&self, paths: &[&PathBuf]) -> Result<Input> {
        let read = || {
            let mut input = Input::default();
            paths.iter().try_for_each(|path| input.read(path)).map(|()| input)
        };
        let (input, mut news) = (read()?, false);
        for folder in paths.iter().filter(|path| (self.refresh || input.may_be_running()) && path.is_dir()) {
            match Input::refresh(folder) {
                Ok(any) => news |= any,
                Err(error) if self.refresh => {
                    log::say(format!("cannot ask for dumps in {}: {error}", folder.display()))
                }
                // A folder that cannot be written to is most likely a copy.
                Err(_) => {}
            }
        }
        Ok(if news { read()? } else { input })
    }

    fn gather(&self) -> Result<Input> {
        let config = Config::capture(&Hints::default())?;
        let (mut paths, mut ranks) = (Vec::new(), Vec::new());
        let sources = self.sources(&config)?;
        for source in &sources {
            match source {
                Source::Path(path) => paths.push(path),
                Source::Rank(addresses) => ranks.push(addresses),
            }
        }
        let (mut input, secret) = (self.read(&paths)?, config.get(&settings::SECRET));
        input.follow(self.follow);
        let mut errors: Vec<_> =
            ranks.iter().filter_map(|rank| input.ask(rank, secret.as_deref()).err()).collect();
        // A host that is down, or a job that has ended, is no reason to ignore the other sources.
        let fatal = (errors.len() == sources.len()).then(|| errors.remove(0));
        errors.into_iter().for_each(log::say);
        fatal.map_or(Ok(input), |error| Err(error.into()))
    }

    pub fn execute(self, out: &mut impl Write) -> Result {
        let input = self.gather()?;
        let report =
            oxcl_analyze::analyze(&input, &Options { stuck_after: self.stuck_after, job: self.job })?;
        let color =
            io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        // The files are written even if whoever reads the verdict has had enough after its first line.
        let shown = if self.json { report.write_json(out) } else { report.write_text(out, color) };
        if let Some(path) = &self.html {
            save(path, |file| report.write_html(file))?;
        }
        if let Some(path) = &self.perfetto {
            save(path, |file| report.write_perfetto(file))?;
        }
        if let Some(folder) = &self.flight_recorder {
            std::fs::create_dir_all(folder)
                .map_err(|error| Error::system(format!("make {}", folder.display()), &error))?;
            for (name, pickle) in report.flight_recorder() {
                save(&folder.join(name), |file| file.write_all(&pickle))?;
            }
        }
        Ok(shown?)
    }
}
