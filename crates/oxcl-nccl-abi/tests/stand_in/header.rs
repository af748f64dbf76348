//! Generates `include/nccl.h` from the exported functions, and keeps the committed one in step.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use oxcl_nccl_sys::{DataType, RedOp, Status};

const SECTIONS: [&str; 8] =
    ["general", "communicators", "collectives", "groups", "memory", "device_api", "extensions", "windows"];
const WIDTH: usize = 116;

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("const {}*", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{}*", c_type(target));
    }
    let name = match rust {
        "" | "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "usize" => "size_t",
        "i64" => "int64_t",
        "u64" => "uint64_t",
        "CudaStream" => "cudaStream_t",
        "Status" => "ncclResult_t",
        "UniqueId" => "ncclUniqueId",
        "Residence" => "ncclScalarResidence_t",
        other => return format!("nccl{other}_t"),
    };
    name.to_owned()
}

fn comment(lines: &[&str]) -> String {
    let lines: Vec<_> = lines.iter().map(|line| format!(" *{line}")).collect();
    format!("/{} */\n", lines.join("\n").trim_start())
}

/// The name and the C declaration of a function, from its signature after `fn`.
fn declare(signature: &str) -> (&str, String) {
    let (name, rest) = signature.split_once('(').unwrap();
    let (arguments, result) = rest.split_once(')').unwrap();
    let arguments = arguments.split(',').filter_map(|argument| argument.trim().split_once(": "));
    let arguments: Vec<_> =
        arguments.map(|(name, rust)| format!("{} {}", c_type(rust), name.trim_start_matches('_'))).collect();
    let mut text = format!("{} {name}(", c_type(result.trim().trim_start_matches("-> ")));
    for (at, argument) in arguments.iter().enumerate() {
        let is_full = text.lines().last().unwrap().len() + argument.len() + 4 > WIDTH;
        text += if at == 0 {
            ""
        } else if is_full {
            ",\n    "
        } else {
            ", "
        };
        text += argument;
    }
    (name, text + if arguments.is_empty() { "void);\n" } else { ");\n" })
}

/// The header, and the functions that it declares.
fn generate(package: &Path) -> (String, BTreeSet<String>) {
    let (mut functions, mut names, mut twins) = (String::new(), BTreeSet::new(), Vec::new());
    let read = |file: &str| std::fs::read_to_string(package.join(format!("src/exports/{file}.rs"))).unwrap();
    let title = |source: &str| {
        let lines: Vec<_> = source.lines().map_while(|line| line.strip_prefix("//!")).collect();
        format!("\n/* {} */\n{}", "-".repeat(WIDTH - 6), comment(&lines))
    };
    for section in SECTIONS {
        let source = read(section);
        functions += &title(&source);
        for (at, _) in source.match_indices("#[unsafe(no_mangle)]") {
            let mut doc: Vec<_> =
                source[..at].lines().rev().map_while(|line| line.strip_prefix("///")).collect();
            doc.reverse();
            let (name, text) = declare(source[at..].split_once("fn ").unwrap().1.split_once('{').unwrap().0);
            write!(functions, "\n{}{text}", comment(&doc)).unwrap();
            names.insert(name.to_owned());
            if name.starts_with("nccl") && !source.starts_with("//! Extensions") {
                twins.push(name.to_owned());
            }
        }
    }
    functions += &(title(&read("twins")) + "\n");
    for name in twins {
        writeln!(functions, "__typeof__({name}) p{name};").unwrap();
        names.insert(format!("p{name}"));
    }
    let values = |name: fn(i32) -> Option<&'static str>| {
        let lines = (0..).map_while(|code| Some(format!("  {} = {code},", name(code)?)));
        lines.collect::<Vec<_>>().join("\n")
    };
    let header = include_str!("types.h")
        .replace("@RESULTS@", &values(|code| Status(code).name()))
        .replace("@TYPES@", &values(|code| DataType(code).name()))
        .replace("@OPS@", &values(|code| RedOp(code).name()))
        .replace("@FUNCTIONS@", &functions);
    (header, names)
}

#[test]
fn the_header_declares_exactly_what_the_library_exports() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let ((header, declared), path) = (generate(package), package.join("include/nccl.h"));
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == header,
        "include/nccl.h is stale; its top says how to refresh it"
    );

    let symbols = crate::output(Command::new("nm").args(["-D", "--defined-only"]).arg(crate::library()));
    let exported: BTreeSet<_> =
        symbols.lines().filter_map(|line| Some(line.split_once(" T ")?.1.to_owned())).collect();
    assert_eq!(exported, declared);
    // NCCL 2.29 has these, with other arguments than the windows here would give them.
    assert!(["ncclPutSignal", "ncclSignal", "ncclWaitSignal"].iter().all(|&name| !exported.contains(name)));
    let dynamic = crate::output(Command::new("readelf").arg("-d").arg(crate::library()));
    assert!(dynamic.contains("soname: [libnccl.so.2]") && dynamic.contains("NODELETE"), "{dynamic}");
    for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")] {
        let strict = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", standard, "-x", language];
        crate::output(Command::new(compiler).args(strict).arg(&path));
    }
}
