//! Records, dumps, logs and profilers, with ranks as real processes.

mod files;
#[allow(dead_code)]
#[path = "../faults/os.rs"]
mod os;
mod profilers;
mod records;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use oxcl::trace::Dump;

/// A directory for one test.
struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("oxcl-test-{name}-{}", std::process::id()));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn name(&self) -> String {
        self.0.display().to_string()
    }

    /// The contents of the files with this ending.
    fn read(&self, ending: &str) -> Vec<String> {
        let paths = std::fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        let wanted = paths.filter(|path| path.extension().is_some_and(|found| found == ending));
        wanted.map(|path| std::fs::read_to_string(path).unwrap()).collect()
    }

    /// By rank. Reading them at any moment also shows that none is ever half written.
    fn dumps(&self) -> Vec<Dump> {
        let mut all: Vec<_> =
            self.read("json").iter().map(|json| Dump::from_json(json.as_bytes()).unwrap()).collect();
        all.sort_by_key(|dump| dump.rank);
        all
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0);
    }
}

fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(100), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Stays outside all communication until the test makes the file `go`.
fn wait_for_go(folder: &str) {
    until("the word to go on", || Path::new(folder).join("go").exists().then_some(()));
}

fn main() {
    let mut suite = oxcl_testkit::Suite::default();
    records::register(&mut suite);
    files::register(&mut suite);
    profilers::register(&mut suite);
    suite.run()
}
