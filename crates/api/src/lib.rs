//! A node's client for the Kubernetes API.
