//! Finds which functions a process enters, with a breakpoint on each that is lifted at its first hit.
#![expect(unsafe_code, reason = "ptrace has no safe wrapper")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

const BREAKPOINT: u8 = 0xcc;
const AT_SYSTEM_CALL: i32 = libc::SIGTRAP | 0x80;

/// Only the thread that attached may follow.
pub struct Tracer {
    /// Where the program is mapped.
    base: u64,
    /// By their places in the program.
    functions: Vec<u64>,
    /// The byte that each breakpoint replaced, by its place.
    replaced: BTreeMap<u64, u8>,
}

impl Tracer {
    /// The agent must not yet have unmapped its start-up code. That is where the trace begins.
    pub fn attach(pid: u32, functions: Vec<u64>) -> Result<Self> {
        let children = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEEXEC;
        let options = children | libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread = thread?.file_name().to_string_lossy().parse()?;
            ptrace(libc::PTRACE_SEIZE, thread, 0, options.unsigned_abs().into()).context("cannot trace the agent")?;
        }
        ptrace(libc::PTRACE_INTERRUPT, pid.cast_signed(), 0, 0)?;
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let base = u64::from_str_radix(maps.split('-').next().unwrap_or_default(), 16)?;
        Ok(Self { base, functions, replaced: BTreeMap::new() })
    }

    /// The functions that are entered until the process ends.
    pub fn follow(mut self) -> Result<BTreeSet<u64>> {
        let mut entered = BTreeSet::new();
        loop {
            let mut status = 0;
            // SAFETY: the call writes one integer.
            let thread = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD) };
            if thread < 0 {
                ensure!(!entered.is_empty(), "the agent was not seen to unmap its start-up code");
                return Ok(entered);
            }
            let mut passed_on = 0;
            match (status >> 16, libc::WSTOPSIG(status)) {
                _ if !libc::WIFSTOPPED(status) => continue,
                (0, AT_SYSTEM_CALL) if self.has_unmapped_code(thread).unwrap_or(false) => self.plant(thread)?,
                (0, libc::SIGTRAP) => entered.extend(self.lift(thread).ok()),
                (0, signal) if signal != AT_SYSTEM_CALL => passed_on = signal,
                _ => {}
            }
            let request = match status >> 16 {
                libc::PTRACE_EVENT_EXEC => libc::PTRACE_DETACH,
                _ if self.replaced.is_empty() => libc::PTRACE_SYSCALL,
                _ => libc::PTRACE_CONT,
            };
            // This fails only for a thread that has been killed meanwhile.
            let _ = ptrace(request, thread, 0, passed_on.unsigned_abs().into());
        }
    }

    fn has_unmapped_code(&self, thread: i32) -> io::Result<bool> {
        let read = |register| ptrace(libc::PTRACE_PEEKUSER, thread, register, 0);
        let (start, code) = (read(RDI)?, self.base + self.functions[self.functions.len() / 2]);
        let covers = (start..start.saturating_add(read(RSI)?)).contains(&code);
        Ok(read(ORIG_RAX)? == libc::SYS_madvise.cast_unsigned() && covers && read(RAX)? == 0)
    }

    fn plant(&mut self, thread: i32) -> io::Result<()> {
        let memory = memory_of(thread)?;
        for place in &self.functions {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, self.base + place)?;
            memory.write_all_at(&[BREAKPOINT], self.base + place)?;
            self.replaced.insert(*place, byte[0]);
        }
        Ok(())
    }

    /// Lifts the breakpoint that `thread` has hit, and winds it back.
    fn lift(&self, thread: i32) -> Result<u64> {
        let address = ptrace(libc::PTRACE_PEEKUSER, thread, RIP, 0)? - 1;
        let place = address.wrapping_sub(self.base);
        memory_of(thread)?.write_all_at(&[*self.replaced.get(&place).context("not a breakpoint")?], address)?;
        ptrace(libc::PTRACE_POKEUSER, thread, RIP, address)?;
        Ok(place)
    }
}

// Where x86-64's registers are in a thread's record.
const RAX: u64 = 10 * 8;
const RSI: u64 = 13 * 8;
const RDI: u64 = 14 * 8;
const ORIG_RAX: u64 = 15 * 8;
const RIP: u64 = 16 * 8;

fn memory_of(thread: i32) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))
}

/// A register that holds a negative number reads as an error.
fn ptrace(request: libc::c_uint, thread: i32, address: u64, data: u64) -> io::Result<u64> {
    // SAFETY: none of the requests that are made here takes a pointer into this process.
    u64::try_from(unsafe { libc::ptrace(request, thread, address, data) }).map_err(|_| io::Error::last_os_error())
}
