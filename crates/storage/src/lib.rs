//! A pod's files on the node: volumes and container logs.
