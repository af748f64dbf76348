//! Tables with fixed columns, so that each row can be printed as soon as it is known.

/// A title and a width.
pub type Column = (&'static str, usize);

pub fn header(columns: &[Column]) -> String {
    row(columns, &columns.iter().map(|(title, _)| title.to_string()).collect::<Vec<_>>())
}

pub fn row(columns: &[Column], cells: &[String]) -> String {
    let cells = columns.iter().zip(cells).map(|((_, width), cell)| format!("{cell:>width$}"));
    cells.collect::<Vec<_>>().join("  ")
}
