//! A Kubernetes node over any backend.
