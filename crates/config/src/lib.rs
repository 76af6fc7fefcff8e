//! The kubelet's flags and configuration files.
