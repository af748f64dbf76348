use oxcl_core::{Algorithm, CallKind, Protocol};

use super::*;

const CLEAN: &str =
    "allreduce,0,65536,tree,simple,2,1,-1,-1,1\nbroadcast,65537,1048576,two-shot,ll,-1,4,32\n";

fn rules(bytes: impl AsRef<[u8]>) -> Result<Vec<Rule>, String> {
    let table = Table::parse("t.conf", bytes.as_ref()).map_err(|error| error.to_string())?;
    Ok(table.rows.into_iter().map(|row| row.rule).collect())
}

#[test]
fn every_column_is_read() {
    let first =
        Rule::new(CallKind::AllReduce, ..=65536).algorithm(Algorithm::Tree).protocol(Protocol::Simple);
    let second = Rule::new(CallKind::Broadcast, 65537..=1 << 20).algorithm(Algorithm::TwoShot);
    let wanted = [
        Rule { hosts: Some(1), registered: Some(true), ..first.channels(2) },
        Rule { hosts: Some(4), ranks: Some(32), ..second.protocol(Protocol::LowLatency) },
    ];
    assert_eq!(rules(CLEAN).unwrap(), wanted);
    assert_eq!(
        rules("reduce,0,-1,auto,auto,0,-1,-1,3").unwrap()[0].to_string(),
        "reduce,0,-1,auto,auto,-1,-1,-1,3,-1"
    );
    assert_eq!(rules("# nothing yet\n"), Ok(vec![]));
}

#[test]
fn files_as_people_save_them_are_read_alike() {
    let header = COLUMNS.join(",");
    let quoted = |line: &str| format!("\"{}\"\n", line.replace(',', "\", \""));
    let reversed = |line: &str| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n";
    let texts = [
        format!("{header}\n{CLEAN}"),
        format!("{}\n{CLEAN}", COLUMNS[..8].join(",")),
        format!("AllReduce tuning, March,,,\n,,,,\n{}\n\n{CLEAN}", header.to_uppercase()),
        format!("{header},notes\n{}", CLEAN.replace("1\n", "1,\"fast, mostly\"\n")),
        format!("  # it's \"tuned\n\"# a, b\",,,\n{}", CLEAN.replace('\n', " # fast\n\n")),
        format!("{header}\n{}", CLEAN.replace("32", "32,,")).lines().map(reversed).collect(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        format!("sep=;\n{}", CLEAN.replace(',', ";").replace("65536", "65536,0")),
        format!("Cluster A, rack 3, two hosts, March, second try\n{header}\n{CLEAN}"),
        CLEAN.replace('\n', "\t# fast\n"),
        CLEAN.replace('\n', "\t\t#fast\n"),
        CLEAN.replace('\n', ",# fast, mostly\n"),
        CLEAN.replace(',', "\t").replace('\n', "\t# fast\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace("65536", "6.5536E+04").replace(",0,", ",0e0,"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " ,\t\t"),
        CLEAN.lines().map(quoted).collect(),
        CLEAN.to_uppercase().replace("ALLREDUCE", "All-Reduce"),
        CLEAN.replace("65536", "64K").replace("1048576", "1 MiB"),
        CLEAN.replace("65536", "65536.0").replace("-1", "-1.0").replace("1048576", "\"1,048,576.00\""),
        CLEAN.replace("65536", "0.0625M").replace("65537", "65.537").replace(",1\n", ",TRUE\n"),
    ];
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{CLEAN}").encode_utf16().flat_map(unit).collect();
    let latin1 = [b"# gr\xf6\xdfer\n", CLEAN.as_bytes()].concat();
    let others = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1];
    for bytes in texts.map(String::into_bytes).into_iter().chain(others) {
        assert_eq!(rules(&bytes), rules(CLEAN), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_mistake_is_named_by_file_line_and_field() {
    for (from, to, message) in [
        ("tree", "tre", r#"t.conf:3: algorithm is "tre": expected one of one-shot, two-shot, ring"#),
        ("allreduce", "allredce", r#"t.conf:3: collective_type is "allredce": expected one of all-reduce"#),
        (",ll,", ",fast,", r#"t.conf:4: protocol is "fast": expected one of simple, ll"#),
        ("65536", "65536.5", r#"max_bytes is "65536.5": expected a number of bytes"#),
        ("65536", "64.000", "may be decimal or set thousands apart"),
        ("65536", "1.234M", "expected a number of bytes"),
        ("65536", "4.29E+09", "a spreadsheet may have rounded it"),
        ("65536", "99999999999999999999", "expected a number of bytes"),
        ("1048576", "8", "t.conf:4: max_bytes is \"8\": expected at least min_bytes"),
        (",2,", ",2000,", "channels is \"2000\": expected a whole number from 0 to 1024, or -1"),
        (",2,", ",,", "channels is \"\""),
        (",4,32", ",4", "t.conf:4: nRanks is missing"),
        (",1\n", ",2\n", "regBuff is \"2\": expected 0, 1 or -1"),
        (",1\n", ",#N/A\n", "regBuff is \"#N/A\""),
        (",1\n", ",1,\"note\n", "t.conf:3: a quotation mark is not closed"),
        (",0,65536,tree,simple,2,1,-1,-1,1", ",,,tree,ll", "t.conf:3: min_bytes is \"\""),
        (",", " ", "t.conf:3: collective_type is"),
        (",65536,tree,simple,2,1,-1,-1,1", "", "t.conf:3: max_bytes is missing"),
        ("allreduce", "collective,min,max,algo\nallreduce", "t.conf:3: the header has no column protocol"),
        (CLEAN, "{\"rules\": []}", "t.conf:3: expected rows of collective_type,min_bytes"),
    ] {
        let error = rules(format!("# tuned\r\n\n{}", CLEAN.replace(from, to))).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    let tabbed = CLEAN.replace(",1\n", ",#N/A\n").replace(',', "\t");
    assert!(rules(tabbed).unwrap_err().contains("regBuff is \"#N/A\""));
    let misspelt = format!("{}\n{CLEAN}", COLUMNS.join(",").replace("regBuff", "regBuf"));
    assert!(rules(misspelt).unwrap_err().ends_with("column 10 is \"regBuf\"; expected regBuff"));
}

/// Whatever the bytes, the parser names a line or gives rules that print as a file of the same rules.
#[test]
fn fuzzed_files_never_panic() {
    let pieces = [
        ",",
        ";",
        "\t",
        "\"",
        "#",
        "\n",
        "\r",
        "-1",
        ".",
        "0",
        "999999999999",
        "K",
        "e9",
        " ",
        "−",
        "é",
        "\0",
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(9), 0);
    let seeds = [CLEAN.to_owned(), format!("title\n{}\n{CLEAN}", COLUMNS.join(",")), CLEAN.replace(',', ";")];
    for _ in 0..3000 {
        let mut bytes = random.choice(&seeds).unwrap().clone().into_bytes();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=bytes.len());
            let new = match random.u8(..8) {
                0 => vec![random.u8(..)],
                1 => [0xff, 0xfe].into(),
                _ => random.choice(pieces).unwrap().into(),
            };
            bytes.splice(at..(at + random.usize(..3)).min(bytes.len()), new);
        }
        match rules(&bytes) {
            Ok(read) => {
                accepted += 1;
                assert_eq!(rules(read.iter().map(|rule| format!("{rule}\n")).collect::<String>()), Ok(read));
            }
            Err(error) => assert!(error.contains(" t.conf:"), "{error}"),
        }
    }
    assert!(accepted > 50, "{accepted}");
}
