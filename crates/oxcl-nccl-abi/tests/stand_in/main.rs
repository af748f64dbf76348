//! Runs C programs on the stand-in. They are built into this binary, so it runs anywhere beside `libnccl.so`.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod header;

use std::ffi::{CString, c_int};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const SOURCES: [(&str, &str); 6] = [
    ("nccl.h", include_str!("../../include/nccl.h")),
    ("harness.h", include_str!("c/harness.h")),
    ("harness.c", include_str!("c/harness.c")),
    ("calls.c", include_str!("c/calls.c")),
    ("life.c", include_str!("c/life.c")),
    ("extensions.c", include_str!("c/extensions.c")),
];

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

fn output(command: &mut Command) -> String {
    let done = command.output().unwrap();
    let [stdout, stderr] = [done.stdout, done.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(done.status.success(), "{command:?}: {}\n{stdout}{stderr}", done.status);
    stdout
}

/// A folder with the scenarios, linked to the library by its soname.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = library().with_file_name("stand-in-tests");
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    SOURCES.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    std::os::unix::fs::symlink(library(), folder.join("libnccl.so.2")).unwrap();
    let sources = SOURCES.map(|(name, _)| name).into_iter().filter(|name| name.ends_with(".c"));
    let mut compiler = Command::new("cc");
    compiler
        .current_dir(&folder)
        .args(["-Wall", "-Werror", "-I.", "-pthread", "-o", "scenarios"])
        .args(sources);
    output(compiler.args(["-L.", "-l:libnccl.so.2", "-ldl", "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]));
    folder
});

fn run(scenario: &str, memory: &str) {
    for ranks in ["processes", "threads"] {
        let mut command = Command::new(BUILT.join("scenarios"));
        for (name, _) in
            std::env::vars().filter(|(name, _)| name.starts_with("OXCL_") || name.starts_with("NCCL_"))
        {
            command.env_remove(name);
        }
        // NVIDIA's NCCL, which PyTorch's wheel brings, cannot run on the emulated driver.
        if std::env::var_os("TEST_FAKE_NCCL").is_some() {
            command.env("OXCL_NCCL_LIBRARY", BUILT.join("absent"));
        }
        if memory == "host" {
            command.env("CUDA_VISIBLE_DEVICES", "").env_remove("LD_LIBRARY_PATH");
        }
        assert_eq!(output(command.args([scenario, ranks, memory])), "passed\n");
    }
}

macro_rules! scenarios {
    (anywhere: $($anywhere:ident)+; on_the_host: $($host:ident)+; on_a_gpu: $($gpu:ident)+;) => {
        mod host {
            $(#[test] fn $anywhere() { super::run(stringify!($anywhere), "host") })+
            $(#[test] fn $host() { super::run(stringify!($host), "host") })+
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $anywhere() { super::run(stringify!($anywhere), "gpu") })+
            $(#[test] #[ignore = "needs a GPU"] fn $gpu() { super::run(stringify!($gpu), "gpu") })+
        }
    };
}

scenarios! {
    anywhere: collectives types_and_ops premultiplied exchange one_thread mismatch abort_a_call revoke split
        shrink non_blocking registration sparse plans windows;
    on_the_host: refusals groups crossed_communicators abort_an_init configuration scalable death simulation
        hints_and_dumps orphaned_split abort_beside_an_init polled_destroy late_refusal exchange_around_a_task
        registered_rules wild_extensions abort_a_window_wait;
    on_a_gpu: host_memory_beside_a_gpu captured_group;
}

#[test]
fn a_tool_reaches_the_library_by_the_twins() {
    fs::write(BUILT.join("tool.c"), include_str!("c/tool.c")).unwrap();
    let flags = ["tool.c", "-o", "tool", "-rdynamic", "-I.", "-L..", "-lnccl"];
    output(Command::new("cc").current_dir(&*BUILT).args(flags));
    let mut tool = Command::new(BUILT.join("tool"));
    tool.env_clear().env("CUDA_VISIBLE_DEVICES", "").env("LD_PRELOAD", library());
    assert_eq!(output(&mut tool), "2 calls, sum 3\n");
}

#[test]
fn nccl_can_be_kept_from_calling_the_stand_in() {
    let open = |path: &Path, flags| {
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the libraries are this test's own.
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) }
    };
    assert!(!open(&library(), libc::RTLD_GLOBAL).is_null());
    let source = "int ncclGetVersion(int *v) { return *v = 7, 0; } int ask(void) { int v; ncclGetVersion(&v); return v; }";
    fs::write(BUILT.join("real.c"), source).unwrap();
    for (name, flag) in
        [("lazy.so", "-Wl,-z,lazy"), ("now.so", "-Wl,-z,now,-z,relro"), ("got.so", "-fno-plt")]
    {
        output(
            Command::new("cc").current_dir(&*BUILT).args(["-shared", "-fPIC", flag, "real.c", "-o", name]),
        );
        // SAFETY: that is the function's type.
        let ask: extern "C" fn() -> c_int =
            unsafe { std::mem::transmute(libc::dlsym(open(&BUILT.join(name), 0), c"ask".as_ptr())) };
        assert_eq!(ask(), 22809);
        oxcl_nccl_sys::abi::bind_to_itself(ask as *const _).unwrap();
        assert_eq!(ask(), 7, "{name}");
    }
}
