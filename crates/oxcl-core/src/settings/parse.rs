//! Parsers for the values of settings. Each refusal says what was expected.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

/// The longest timeout. It keeps `now + timeout` far from overflow.
pub const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A positive number of seconds, which may have a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64()))),
        _ => Err("expected a positive number of seconds".to_owned()),
    }
}

/// `1` or `0`, or the usual words for them.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("expected 1 or 0".to_owned()),
    }
}

/// Any text; empty means unset.
pub fn text(text: &str) -> Result<Option<String>, String> {
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

/// A name, or `auto` for `None`.
pub fn auto_or<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|error| format!("{error}, or auto"))
}

/// A whole number from `MIN` to `MAX`, or `auto` for `None`.
pub fn auto_or_number<const MIN: usize, const MAX: usize>(text: &str) -> Result<Option<usize>, String> {
    match auto_or::<usize>(text.trim()) {
        Ok(number) if number.is_none_or(|number| (MIN..=MAX).contains(&number)) => Ok(number),
        _ => Err(format!("expected a whole number from {MIN} to {MAX}, or auto")),
    }
}

/// A number of bytes: `4096`, `4K`, `4KB` or `4KiB`, and likewise M, G and T. All are powers of 1024.
pub fn bytes(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_uppercase();
    let power = ["", "K", "M", "G", "T"].iter().position(|prefix| {
        unit.strip_prefix(prefix)
            .is_some_and(|rest| matches!(rest, "" | "B") || !prefix.is_empty() && rest == "IB")
    });
    let value = power.and_then(|power| digits.parse::<usize>().ok()?.checked_mul(1 << (10 * power)));
    value.ok_or_else(|| "expected a number of bytes, such as 4096, 64K or 1MiB".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        assert_eq!(["8", "4K", " 2 MiB ", "1gb", "7B"].map(bytes), [8, 4096, 2 << 20, 1 << 30, 7].map(Ok));
        for bad in ["", "K", "-1", "1.5M", "4iB", "4X", "99999999999T"] {
            assert!(bytes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn timeouts() {
        assert_eq!(["0.25", "inf"].map(seconds), [Duration::from_millis(250), LONGEST_WAIT].map(Ok));
        assert!(["0", "-1", "nan", "10s"].iter().all(|bad| seconds(bad).is_err()));
    }
}
