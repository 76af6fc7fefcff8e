//! The calls that no safe library wraps.
#![expect(unsafe_code, reason = "unshare, clone and interface flags have no safe wrappers")]

use std::{
    ffi::{c_int, c_void},
    io, mem,
    os::fd::AsRawFd,
    ptr,
};

use rustix::{
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
    process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};

/// Moves the calling thread into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only a private descriptor table is unsound, and that flag is taken out.
    Ok(unsafe { unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Brings up `lo` in the calling thread's network.
pub fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: zeros are a valid request, and the kernel reads no more than the request.
    let outcome = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        ptr::copy_nonoverlapping(c"lo".as_ptr(), request.ifr_name.as_mut_ptr(), 2);
        request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().unwrap_or_default();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request)
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A child that sleeps in new namespaces until it is dropped. A process with threads cannot make a user namespace.
pub struct Sleeper(Pid);

impl Sleeper {
    pub fn start(namespaces: UnshareFlags) -> io::Result<Self> {
        extern "C" fn sleep(parent: *mut c_void) -> c_int {
            // SAFETY: these are bare system calls, and the child has its own copy of what the pointer names.
            unsafe {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                while libc::getppid() == *parent.cast::<libc::pid_t>() {
                    libc::pause();
                }
            }
            0
        }
        let (mut stack, mut parent) = (vec![0_u128; 4096], getpid().as_raw_nonzero().get());
        let flags = namespaces.bits().cast_signed() | libc::SIGCHLD;
        // SAFETY: the child runs on its own copy of the memory, in which the stack is aligned and otherwise unused.
        let pid = unsafe { libc::clone(sleep, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut parent).cast()) };
        Pid::from_raw(pid.max(0)).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub fn pid(&self) -> i32 {
        self.0.as_raw_nonzero().get()
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // Neither can fail for a child that has not been waited for.
        kill_process(self.0, Signal::KILL).ok();
        rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty())).ok();
    }
}
