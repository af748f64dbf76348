//! The fields of one row. Each parser's error is what it expected.

use oxcl_core::MAX_CHANNELS;
use oxcl_core::settings::{lists, parse};

use super::{COLUMNS, REQUIRED, Row};
use crate::{Rule, collective};

const A_SIZE: &str = "expected a number of bytes, such as 65536, 64K or 1MiB";

/// The digits of a number whose thousands are set apart by one kind of mark.
fn ungrouped(text: &str) -> Option<String> {
    let mark =
        text.chars().find(|c| !c.is_ascii_digit()).filter(|c| ",._'’".contains(*c) || c.is_whitespace())?;
    let groups: Vec<_> = text.split(mark).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3 && group.bytes().all(|c| c.is_ascii_digit()));
    is_grouped.then(|| groups.concat())
}

/// `text` times `unit`, which must be whole. `None` if it is no such number, and an error if it could be two.
fn whole(text: &str, unit: u64) -> Option<Result<u64, String>> {
    let digits = |text: &str| {
        let plain = || text.bytes().all(|c| c.is_ascii_digit()).then(|| text.to_owned());
        plain().or_else(|| ungrouped(text))?.parse::<u64>().ok()
    };
    let as_integer = digits(text).and_then(|number| number.checked_mul(unit));
    let as_decimal = text.rsplit_once(['.', ',']).and_then(|(before, after)| {
        if before.contains(text[before.len()..].chars().next()?) || !after.bytes().all(|c| c.is_ascii_digit())
        {
            return None;
        }
        let scale = 10u128.checked_pow(after.len() as u32)?;
        let part = after.parse::<u128>().ok()?.checked_mul(unit.into()).filter(|part| part % scale == 0)?;
        digits(before)?.checked_mul(unit)?.checked_add((part / scale) as u64)
    });
    match (as_integer, as_decimal) {
        (Some(_), Some(_)) => {
            Some(Err("the mark may be decimal or set thousands apart; expected plain digits".to_owned()))
        }
        // 1.234M is no whole number of bytes, but was hardly meant as 1234M.
        (Some(_), None) if unit > 1 && text.contains(['.', ',']) => None,
        (one, other) => one.or(other).map(Ok),
    }
}

pub(super) fn size(text: &str) -> Result<u64, String> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    if let Some(exponent) = unit.strip_prefix(['e', 'E']).and_then(|it| it.parse::<u32>().ok()) {
        let scale = 10u64.checked_pow(exponent).ok_or(A_SIZE)?;
        let decimals = number.split_once(['.', ',']).map_or(0, |(_, decimals)| decimals.len());
        if decimals < exponent as usize {
            return Err(
                "a spreadsheet may have rounded it; expected every digit, or a unit as in 4G".to_owned()
            );
        }
        // One more zero keeps three decimals from looking like thousands.
        return whole(&format!("{number}{}", if decimals == 3 { "0" } else { "" }), scale)
            .unwrap_or(Err(A_SIZE.to_owned()));
    }
    let unit = parse::bytes(&format!("1{unit}")).map_err(|_| A_SIZE)?;
    whole(number.trim_end(), unit as u64).unwrap_or(Err(A_SIZE.to_owned()))
}

fn is_any(text: &str) -> bool {
    let is_minus_one = text.strip_prefix(['-', '−']).is_some_and(|rest| whole(rest, 1) == Some(Ok(1)));
    is_minus_one || ["any", "auto", "*"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// A number from `least` to `most`, or -1 for `None`.
fn count(text: &str, least: u64, most: u64) -> Result<Option<usize>, String> {
    match whole(text.strip_prefix('+').unwrap_or(text), 1).transpose()? {
        Some(count) if (least..=most).contains(&count) => Ok(Some(count as usize)),
        _ if is_any(text) => Ok(None),
        _ => Err(format!("expected a whole number from {least} to {most}, or -1")),
    }
}

/// The row whose cells are in the order of [`COLUMNS`].
pub(super) fn row(line: usize, cells: [Option<&str>; COLUMNS.len()]) -> Result<Row, String> {
    fn field<T>(
        cells: &[Option<&str>],
        at: usize,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        let name = COLUMNS[at];
        let text = match cells[at] {
            None | Some("") if at >= REQUIRED => "-1",
            None => return Err(format!("{name} is missing; expected {}", COLUMNS[..REQUIRED].join(","))),
            Some(text) => text,
        };
        parse(text).map_err(|expected| {
            format!("{name} is {:?}: {expected}", text.chars().take(60).collect::<String>())
        })
    }
    let condition = |at| field(&cells, at, |text| count(text, 1, i32::MAX as u64));
    let kind = field(&cells, 0, collective)?;
    let min_bytes = field(&cells, 1, size)?;
    let max_bytes = field(&cells, 2, |text| match if is_any(text) { u64::MAX } else { size(text)? } {
        max if max < min_bytes => Err(format!("expected at least min_bytes, which is {min_bytes}")),
        max => Ok(max),
    })?;
    let switch_algorithm = cells[3].filter(|name| lists::needs_switches(name)).map(str::to_lowercase);
    let rule = Rule {
        kind,
        min_bytes,
        max_bytes,
        algorithm: if switch_algorithm.is_some() { None } else { field(&cells, 3, parse::auto_or)? },
        protocol: field(&cells, 4, parse::auto_or)?,
        // NCCL takes 0 to mean its default, too.
        channels: field(&cells, 5, |text| count(text, 0, MAX_CHANNELS as u64))?.filter(|&it| it > 0),
        hosts: condition(6)?,
        ranks: condition(7)?,
        grouped: condition(8)?,
        registered: field(&cells, 9, |text| match count(text, 0, 1) {
            Ok(flag) => Ok(flag.map(|flag| flag == 1)),
            Err(_) => parse::switch(text).map(Some).map_err(|_| "expected 0, 1 or -1".to_owned()),
        })?,
    };
    Ok(Row { line, rule, switch_algorithm, ll128: cells[4].is_some_and(|name| name.ends_with("128")) })
}
