//! What only a real Linux host has: cgroups, mounts and machine readings.
