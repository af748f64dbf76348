//! What a rank does to its own process, and reads about it.

#![allow(unsafe_code)]

use std::time::Duration;

fn signal_self(signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(libc::getpid(), signal) };
}

pub fn die() -> ! {
    signal_self(libc::SIGKILL);
    hang()
}

/// Returns once the test has woken this process.
pub fn freeze() {
    // SAFETY: it takes no pointer. Unlike `kill`, it stops this very thread before it returns.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Stays alive, and makes no call.
pub fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

pub fn after(delay: Duration, act: impl FnOnce() + Send + 'static) -> std::thread::JoinHandle<()> {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        act();
    })
}

/// Ends the process with no destructor or exit handler, as Python's `multiprocessing` does.
pub fn exit_abruptly() -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(0) }
}

/// Runs `child` in a forked copy of this process, and returns the copy's id.
pub fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the C library keeps its allocator usable in the child, which never returns from here.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        child();
        std::process::exit(0);
    }
    assert!(pid > 0);
    pid
}

pub fn succeeds(child: i32) -> bool {
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &mut status, 0) == child && status == 0 }
}

/// Interrupts the system calls of every thread of this process, over and over.
pub fn start_interrupting() {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: all zeros is an action with no flags, so without `SA_RESTART`. The handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
    }
    std::thread::spawn(|| {
        loop {
            for thread in numbers_in("/proc/self/task") {
                // SAFETY: it takes no pointer, and reaches only threads of this process.
                unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
            }
            std::thread::sleep(Duration::from_micros(500));
        }
    });
}

pub fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The connected sockets that this process opened itself: inherited ones are not closed on exec.
pub fn links() -> Vec<i32> {
    let is_link = |&fd: &i32| {
        let (mut address, mut len) = ([0u64; 16], 128);
        // SAFETY: `address` has room for `len` bytes.
        unsafe {
            libc::getpeername(fd, address.as_mut_ptr().cast(), &mut len) == 0
                && libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC
        }
    };
    numbers_in("/proc/self/fd").into_iter().filter(is_link).collect()
}

/// Ends one of [`links`] at both ends, as a firewall might.
pub fn cut(link: i32) {
    // SAFETY: it takes no pointer, and the descriptor stays open.
    unsafe { libc::shutdown(link, libc::SHUT_RDWR) };
}

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
