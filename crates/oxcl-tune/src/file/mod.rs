//! Tuner files: rows of rules in the CSV form of NCCL's example tuner, as editors and spreadsheets save it.
//!
//! Whatever is not plainly a comment, a title or a header must be a rule, so no mistake goes unnoticed.

mod fields;
#[cfg(test)]
mod tests;

use std::path::Path;

use oxcl_core::settings::{self, Config, Source, warn_once};
use oxcl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::disk::{decode, read_file};
use crate::{Rule, collective};

/// The names of the columns, in order.
pub const COLUMNS: [&str; 10] = [
    "collective_type",
    "min_bytes",
    "max_bytes",
    "algorithm",
    "protocol",
    "channels",
    "nNodes",
    "nRanks",
    "numPipeOps",
    "regBuff",
];
/// What else a header may call each.
const SYNONYMS: [&[&str]; 10] = [
    &["collective", "colltype"],
    &["min"],
    &["max"],
    &["algo"],
    &["proto"],
    &["nchannels"],
    &["nodes", "hosts"],
    &["ranks"],
    &["pipeops"],
    &["registered"],
];
/// The rest may be left out.
const REQUIRED: usize = 8;
const MOST_MIB: u64 = 1;
const DEFAULT_FILE: &str = "nccl_tuner.conf";

/// A rule, as a file gave it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// Its line, from 1.
    pub line: usize,
    /// The rule.
    pub rule: Rule,
    /// Its algorithm, if only NCCL has that one. `native` then skips the row.
    pub switch_algorithm: Option<String>,
    /// Whether its protocol was `ll128`, which only NCCL tells from `ll`.
    pub ll128: bool,
}

/// The rules of one tuner file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// The file, for messages.
    pub path: String,
    /// Its rules, in order.
    pub rows: Vec<Row>,
}

/// A line, and what is wrong there.
type Mistake = (usize, String);
/// For each of [`COLUMNS`], where it is in a row.
type Places = [Option<usize>; COLUMNS.len()];

impl Table {
    /// The file that the settings name, or else the default one. NCCL's variable may name a missing file.
    pub fn find(config: &Config) -> Result<Self> {
        match config.lookup(&settings::TUNER_FILE.spec) {
            ("none", _) => Ok(Self::default()),
            ("", _) if Path::new(DEFAULT_FILE).is_file() => Self::read(DEFAULT_FILE.as_ref()),
            ("", _) => Ok(Self::default()),
            (path, Source::Variable(name @ "NCCL_TUNER_CONFIG_FILE")) if !Path::new(path).exists() => {
                warn_once(format!("{name} names {path}, which does not exist; going on without it"));
                Ok(Self::default())
            }
            (path, _) => Self::read(path.as_ref()),
        }
    }

    /// Reads the file at `path`, and warns of rows that `native` can never use.
    pub fn read(path: &Path) -> Result<Self> {
        let table = Self::parse(&path.display().to_string(), &read_file("tuner file", path, MOST_MIB)?)?;
        for row in &table.rows {
            let why = match (&row.switch_algorithm, row.rule.check()) {
                (Some(name), _) => format!("it has no {name}"),
                (None, Err(Error::InvalidArgument { message })) => message,
                (None, _) => continue,
            };
            warn_once(format!("{}:{}: native skips this row: {why}", table.path, row.line));
        }
        Ok(table)
    }

    /// Parses the content of the file `path`.
    pub fn parse(path: &str, bytes: &[u8]) -> Result<Self> {
        let rows = rows(path, &decode(bytes));
        let rows = rows.map_err(|(line, problem)| Error::invalid(format!("{path}:{line}: {problem}")))?;
        Ok(Self { path: path.to_owned(), rows })
    }
}

/// What divides `line` into enough cells for a rule. Commas may also be in numbers, and tabs may be padding.
fn delimiter(line: &str) -> Option<char> {
    [';', ',', '\t', '|'].into_iter().find(|&it| line.matches(it).count() >= REQUIRED - 1)
}

/// A `#` that fills a later cell is kept: it may be a spreadsheet's `#N/A`.
fn without_comment(line: &str) -> &str {
    let Some((before, after)) = line.split_once('#') else { return line };
    let starts_cell = before.ends_with(delimiter(line).unwrap_or(','));
    let fills_cell = starts_cell && after.starts_with(|next: char| !next.is_whitespace());
    match before.trim_matches([' ', '\t', '"', ',', ';']) {
        "" => "",
        _ if fills_cell || before.matches('"').count() % 2 == 1 => line,
        _ => before,
    }
}

/// The cells of each line that has any, with the line's number.
fn records(text: &str) -> Result<Vec<(usize, Vec<String>)>, Mistake> {
    let lines = (1..).zip(text.lines().map(without_comment)).filter(|(_, line)| !line.trim().is_empty());
    let (numbers, lines): (Vec<usize>, Vec<_>) = lines.unzip();
    let delimiter = lines.iter().find_map(|line| delimiter(line)).unwrap_or(',');
    let joined = lines.join("\n");
    let mut builder = csv::ReaderBuilder::new();
    let reader =
        builder.has_headers(false).flexible(true).delimiter(delimiter as u8).from_reader(joined.as_bytes());
    let mut records = Vec::new();
    for (line, record) in numbers.into_iter().zip(reader.into_records()) {
        let record = record.map_err(|error| (line, error.to_string()))?;
        if record.as_slice().contains('\0') {
            return Err((line, "expected text in UTF-8, or in UTF-16 with a byte-order mark".to_owned()));
        } else if record.as_slice().contains('\n') {
            return Err((line, "a quotation mark is not closed on this line".to_owned()));
        }
        let clean = |cell: &str| cell.trim().trim_matches(['"', '\'']).trim().to_owned();
        let cells: Vec<_> = record.iter().map(clean).collect();
        if cells.iter().any(|cell| !cell.is_empty()) {
            records.push((line, cells));
        }
    }
    Ok(records)
}

fn column(cell: &str) -> Option<usize> {
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    let cell = letters(cell);
    (0..COLUMNS.len()).find(|&at| letters(COLUMNS[at]) == cell || SYNONYMS[at].contains(&&*cell))
}

/// Where a header puts each column. `notice` is told of those that it does not know.
fn header(cells: &[String], notice: impl Fn(String)) -> Result<Places, String> {
    let mut places: Places = Default::default();
    for (at, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        match column(cell) {
            Some(column) if places[column].replace(at).is_some() => {
                return Err(format!("the header has {} twice", COLUMNS[column]));
            }
            Some(_) => {}
            None => notice(format!("ignoring the column {cell:?}")),
        }
    }
    for (column, name) in COLUMNS.iter().enumerate() {
        let stranger = cells.get(column).filter(|cell| !cell.is_empty() && self::column(cell).is_none());
        match (places[column], stranger) {
            (Some(_), _) => {}
            (None, _) if column < REQUIRED => return Err(format!("the header has no column {name}")),
            // NCCL would read it as this column, and a person might not mean that.
            (None, Some(cell)) => return Err(format!("column {} is {cell:?}; expected {name}", column + 1)),
            (None, None) => places[column] = cells.get(column).is_none_or(String::is_empty).then_some(column),
        }
    }
    Ok(places)
}

fn is_header(cells: &[String]) -> bool {
    cells.iter().filter_map(|cell| column(cell)).count() >= 3
}

/// Whether a line above the first rule is too unlike one to be a mistake in one. With no header to say where the
/// rules begin, it must also be short.
fn is_title(cells: &[String], header_follows: bool) -> bool {
    let text = cells.join(" ");
    let words: Vec<_> = text.split([' ', '\t', ',', ';', '|', ':']).filter(|word| !word.is_empty()).collect();
    let has_size = words.get(1).is_some_and(|word| fields::size(word).is_ok());
    let looks_like_rule = has_size && (words.len() >= REQUIRED || collective(words[0]).is_ok());
    let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
    let names_a_call = filled > 1 && collective(&cells[0]).is_ok();
    filled < if header_follows { REQUIRED } else { 4 } && !looks_like_rule && !names_a_call
}

fn rows(path: &str, text: &str) -> Result<Vec<Row>, Mistake> {
    let (mut rows, mut places, mut title) = (Vec::new(), None, None);
    let records = records(text)?;
    let has_header = records.iter().any(|(_, cells)| is_header(cells));
    for (line, cells) in records {
        if is_header(&cells) {
            let notice = |what| warn_once(format!("{path}:{line}: {what}"));
            places = Some(header(&cells, notice).map_err(|problem| (line, problem))?);
        } else if places.is_none() && is_title(&cells, has_header) {
            title.get_or_insert(line);
        } else {
            let places = places.get_or_insert(std::array::from_fn(Some));
            let cells = places.map(|place| cells.get(place?).map(String::as_str));
            rows.push(fields::row(line, cells).map_err(|problem| (line, problem))?);
        }
    }
    match (title, places) {
        (Some(line), None) => Err((line, format!("expected rows of {}", COLUMNS.join(",")))),
        _ => Ok(rows),
    }
}
