//! Finds which functions a process enters, with a breakpoint on each that is lifted at its first hit.
#![expect(unsafe_code, reason = "ptrace has no safe wrapper")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

const BREAKPOINT: u8 = 0xcc;
/// Where x86-64's instruction pointer is among a thread's registers.
const INSTRUCTION_POINTER: u64 = 16 * 8;

/// Only the thread that attached may follow.
pub struct Tracer {
    /// Where the program is mapped.
    base: u64,
    /// The byte that each breakpoint replaced, by its place in the program.
    replaced: BTreeMap<u64, u8>,
}

impl Tracer {
    /// `functions` are places in the program.
    pub fn attach(pid: u32, functions: impl Iterator<Item = u64>) -> Result<Self> {
        let options =
            libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL;
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread = thread?.file_name().to_string_lossy().parse()?;
            ptrace(libc::PTRACE_SEIZE, thread, 0, options.unsigned_abs().into()).context("cannot trace the agent")?;
        }
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let base = u64::from_str_radix(maps.split('-').next().unwrap_or_default(), 16)?;
        let (memory, mut replaced) = (memory_of(pid.cast_signed())?, BTreeMap::new());
        for place in functions {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, base + place)?;
            memory.write_all_at(&[BREAKPOINT], base + place)?;
            replaced.insert(place, byte[0]);
        }
        Ok(Self { base, replaced })
    }

    /// The functions that are entered until the process ends.
    pub fn follow(self) -> BTreeSet<u64> {
        let mut entered = BTreeSet::new();
        loop {
            let mut status = 0;
            // SAFETY: the call writes one integer.
            let thread = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD) };
            if thread < 0 {
                return entered;
            }
            if !libc::WIFSTOPPED(status) {
                continue;
            }
            let (request, signal) = match (status >> 16, libc::WSTOPSIG(status)) {
                (libc::PTRACE_EVENT_EXEC, _) => (libc::PTRACE_DETACH, 0),
                (0, libc::SIGTRAP) => {
                    entered.extend(self.lift(thread).ok());
                    (libc::PTRACE_CONT, 0)
                }
                (0, signal) => (libc::PTRACE_CONT, signal),
                _ => (libc::PTRACE_CONT, 0),
            };
            // This fails only for a thread that has been killed meanwhile.
            let _ = ptrace(request, thread, 0, signal.unsigned_abs().into());
        }
    }

    /// Lifts the breakpoint that `thread` has hit, and winds it back.
    fn lift(&self, thread: i32) -> Result<u64> {
        let address = ptrace(libc::PTRACE_PEEKUSER, thread, INSTRUCTION_POINTER, 0)? - 1;
        let place = address.wrapping_sub(self.base);
        memory_of(thread)?.write_all_at(&[*self.replaced.get(&place).context("not a breakpoint")?], address)?;
        ptrace(libc::PTRACE_POKEUSER, thread, INSTRUCTION_POINTER, address)?;
        Ok(place)
    }
}

fn memory_of(thread: i32) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))
}

fn ptrace(request: libc::c_uint, thread: i32, address: u64, data: u64) -> io::Result<u64> {
    // SAFETY: none of the requests that are made here takes a pointer into this process.
    u64::try_from(unsafe { libc::ptrace(request, thread, address, data) }).map_err(|_| io::Error::last_os_error())
}
