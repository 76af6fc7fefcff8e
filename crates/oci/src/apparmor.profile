# A container may do as it likes with its own files and network. It may not mount, reach outside itself, or change
# the kernel through /proc and /sys.
profile ferrolet-default flags=(attach_disconnected,mediate_deleted) {
  capability,
  file,
  network,
  unix,
  umount,
  deny mount,

  signal peer=ferrolet-default,
  signal (receive) peer={unconfined,crun,runc},
  ptrace (trace,tracedby,read,readby) peer=ferrolet-default,
  ptrace (tracedby,readby) peer={unconfined,crun,runc},

  # In /proc, only the directories of processes and the shared memory settings are writable.
  deny /proc/* w,
  deny /proc/[^0-9s]*/** w,
  deny /proc/s[^y]*/** w,
  deny /proc/sys[^/]*/** w,
  deny /proc/sys/[^k]** w,
  deny /proc/sys/kernel/{[^s],s[^h],sh[^m]}** w,
  deny /proc/{kcore,kmem,mem,sysrq-trigger} rwklx,

  # In /sys, only cgroups are.
  deny /sys/{[^f],f[^s],fs/[^c],fs/c[^g]}** wklx,
  deny /sys/{firmware,kernel/security,devices/virtual/powercap}/** rwklx,
}
