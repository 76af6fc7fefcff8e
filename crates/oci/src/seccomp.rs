//! Seccomp profiles. The default allows the calls that stay within a container, and those that its capabilities are
//! for. Runtimes skip the names that an architecture lacks.

use std::path::Path;

use ferrolet_cri::api::{LinuxContainerSecurityContext, ProfileType};
use ferrolet_storage::{During, FileError, Result};
use serde_json::{Value, json};

use crate::capabilities::Capabilities;

const EPERM: u32 = 1;
const ENOSYS: u32 = 38;
const AF_ALG: u32 = 38;
const AF_NFC: u32 = 39;
const AF_VSOCK: u32 = 40;
/// The flags of `clone` for new mount, cgroup, UTS, IPC, user, PID and network namespaces.
const NEW_NAMESPACES: u32 = 0x7e02_0000;
/// Plain Linux, 32-bit, an old version number, both of those, and the query.
const PERSONALITIES: [u32; 5] = [0, 0x8, 0x2_0000, 0x2_0008, u32::MAX];

/// Left out on purpose: key rings, io_uring, userfaultfd, kexec, swap, `pivot_root`, page migration and obsolete calls.
const HARMLESS: [&str; 11] = [
    // Descriptors
    "open openat openat2 creat close close_range dup dup2 dup3 fcntl fcntl64 flock ioctl lseek _llseek pipe pipe2 \
     read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 sendfile sendfile64 splice tee vmsplice \
     copy_file_range readahead fadvise64 fadvise64_64 fallocate cachestat sync syncfs fsync fdatasync sync_file_range \
     io_setup io_submit io_cancel io_destroy io_getevents io_pgetevents io_pgetevents_time64",
    // Paths
    "access faccessat faccessat2 chdir fchdir getcwd getdents getdents64 mkdir mkdirat rmdir mknod mknodat link linkat \
     symlink symlinkat readlink readlinkat unlink unlinkat rename renameat renameat2 truncate truncate64 ftruncate \
     ftruncate64 name_to_handle_at umask",
    // Attributes
    "stat stat64 lstat lstat64 fstat fstat64 fstatat64 newfstatat statx statfs statfs64 fstatfs fstatfs64 chmod fchmod \
     fchmodat fchmodat2 chown chown32 lchown lchown32 fchown fchown32 fchownat utime utimes futimesat utimensat \
     utimensat_time64 getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr \
     removexattr lremovexattr fremovexattr getxattrat setxattrat listxattrat removexattrat statmount listmount",
    // Waiting
    "poll ppoll ppoll_time64 select _newselect pselect6 pselect6_time64 epoll_create epoll_create1 epoll_ctl \
     epoll_wait epoll_pwait epoll_pwait2 eventfd eventfd2 inotify_init inotify_init1 inotify_add_watch \
     inotify_rm_watch fanotify_mark futex futex_time64 futex_wait futex_waitv futex_wake futex_requeue \
     get_robust_list set_robust_list pause restart_syscall",
    // Memory
    "brk mmap mmap2 munmap mremap mprotect madvise mincore msync mlock mlock2 mlockall munlock munlockall membarrier \
     memfd_create memfd_secret remap_file_pages map_shadow_stack pkey_alloc pkey_free pkey_mprotect mseal",
    // Processes
    "fork vfork execve execveat exit exit_group wait4 waitid waitpid getpid getppid gettid getpgid getpgrp setpgid \
     getsid setsid pidfd_open process_mrelease prctl rseq set_tid_address get_thread_area set_thread_area ptrace \
     process_vm_readv process_vm_writev getrlimit ugetrlimit setrlimit prlimit64 getrusage times uname sysinfo \
     getrandom seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self lsm_get_self_attr \
     lsm_set_self_attr lsm_list_modules uretprobe",
    // Scheduling
    "getcpu getpriority setpriority ioprio_get ioprio_set sched_yield sched_getaffinity sched_setaffinity \
     sched_getattr sched_setattr sched_getparam sched_setparam sched_getscheduler sched_setscheduler \
     sched_get_priority_min sched_get_priority_max sched_rr_get_interval sched_rr_get_interval_time64",
    // Identity
    "capget capset getuid getuid32 geteuid geteuid32 getresuid getresuid32 getgid getgid32 getegid getegid32 \
     getresgid getresgid32 getgroups getgroups32 setuid setuid32 setreuid setreuid32 setresuid setresuid32 setfsuid \
     setfsuid32 setgid setgid32 setregid setregid32 setresgid setresgid32 setfsgid setfsgid32 setgroups setgroups32",
    // Signals and time
    "kill tkill tgkill pidfd_send_signal sigaltstack signalfd signalfd4 sigprocmask sigreturn rt_sigaction \
     rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_tgsigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait \
     rt_sigtimedwait_time64 alarm getitimer setitimer time gettimeofday adjtimex nanosleep clock_adjtime \
     clock_adjtime64 clock_getres clock_getres_time64 clock_gettime clock_gettime64 clock_nanosleep \
     clock_nanosleep_time64 timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64 timer_settime \
     timer_settime64 timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime timerfd_settime64",
    // Sockets
    "socketcall socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt \
     send sendto sendmsg sendmmsg recv recvfrom recvmsg recvmmsg recvmmsg_time64",
    // IPC
    "ipc msgget msgctl msgsnd msgrcv semget semctl semop semtimedop semtimedop_time64 shmget shmctl shmat shmdt \
     mq_open mq_unlink mq_notify mq_getsetattr mq_timedsend mq_timedsend_time64 mq_timedreceive mq_timedreceive_time64",
];

const BY_CAPABILITY: [(&str, &str); 14] = [
    ("BPF", "bpf"),
    ("DAC_READ_SEARCH", "open_by_handle_at"),
    ("PERFMON", "perf_event_open"),
    (
        "SYS_ADMIN",
        "clone clone3 unshare setns mount umount umount2 mount_setattr move_mount open_tree fsopen fsconfig fsmount \
         fspick sethostname setdomainname quotactl quotactl_fd fanotify_init bpf perf_event_open syslog",
    ),
    ("SYS_BOOT", "reboot"),
    ("SYS_CHROOT", "chroot"),
    ("SYS_MODULE", "init_module finit_module delete_module"),
    ("SYS_NICE", "get_mempolicy set_mempolicy set_mempolicy_home_node mbind"),
    ("SYS_PACCT", "acct"),
    ("SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("SYS_RAWIO", "iopl ioperm"),
    ("SYS_TIME", "settimeofday stime clock_settime clock_settime64"),
    ("SYS_TTY_CONFIG", "vhangup"),
    ("SYSLOG", "syslog"),
];

/// The instruction sets that this machine also runs, and the calls that only they have.
fn architecture() -> (&'static [&'static str], &'static str) {
    const ARM: &str = "arm_fadvise64_64 arm_sync_file_range sync_file_range2 breakpoint cacheflush set_tls";
    match std::env::consts::ARCH {
        "x86_64" => (&["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"], "arch_prctl modify_ldt"),
        "x86" => (&[], "arch_prctl modify_ldt"),
        "aarch64" => (&["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"], ARM),
        "arm" => (&[], ARM),
        "riscv64" => (&[], "riscv_flush_icache riscv_hwprobe"),
        "powerpc64" => (&[], "sync_file_range2 swapcontext"),
        "s390x" => (&[], "s390_pci_mmio_read s390_pci_mmio_write s390_runtime_instr"),
        _ => (&[], ""),
    }
}

/// The container's profile. A privileged one has none.
pub fn profile(security: &LinuxContainerSecurityContext, capabilities: Capabilities) -> Result<Option<Value>> {
    let Some(asked) = security.seccomp.as_ref().filter(|_| !security.privileged) else { return Ok(None) };
    match asked.profile_type() {
        ProfileType::Unconfined => Ok(None),
        ProfileType::RuntimeDefault => Ok(Some(default(capabilities))),
        ProfileType::Localhost => local(Path::new(&asked.localhost_ref)).map(Some),
    }
}

fn local(path: &Path) -> Result<Value> {
    let content = std::fs::read(path).during("load the seccomp profile", path)?;
    let profile: Value = serde_json::from_slice(&content).during("load the seccomp profile", path)?;
    // runc takes a profile without one for no profile at all.
    match profile["defaultAction"].as_str() {
        Some(action) if !action.is_empty() => Ok(profile),
        _ => Err(FileError::Invalid(format!("the seccomp profile {} has no defaultAction", path.display()))),
    }
}

fn default(capabilities: Capabilities) -> Value {
    let (architectures, particular) = architecture();
    let earned = BY_CAPABILITY.into_iter().filter(|(name, _)| capabilities.has(name)).map(|(_, calls)| calls);
    let names: Vec<_> =
        HARMLESS.into_iter().chain([particular]).chain(earned).flat_map(str::split_whitespace).collect();
    let allow_if = |name: &str, index: u32, comparison: &str, value: u32| json!({"names": [name], "action": "SCMP_ACT_ALLOW", "args": [{"index": index, "op": comparison, "value": value}]});
    let mut rules = vec![json!({"names": names, "action": "SCMP_ACT_ALLOW"})];
    // Every family but the kernel's ciphers and virtual machine sockets, which belong to no network namespace. Two
    // conditions on one argument cannot be joined, so these are the ranges around them.
    let families = [("SCMP_CMP_LT", AF_ALG), ("SCMP_CMP_EQ", AF_NFC), ("SCMP_CMP_GT", AF_VSOCK)];
    rules.extend(families.map(|(comparison, family)| allow_if("socket", 0, comparison, family)));
    rules.extend(PERSONALITIES.map(|personality| allow_if("personality", 0, "SCMP_CMP_EQ", personality)));
    if !capabilities.has("SYS_ADMIN") {
        rules.push(allow_if("clone", cfg!(target_arch = "s390x").into(), "SCMP_CMP_MASKED_EQ", NEW_NAMESPACES));
        // A filter cannot see the flags of `clone3`. This answer makes the C library fall back on `clone`.
        rules.push(json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS}));
    }
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": EPERM, "architectures": architectures, "syscalls": rules})
}
