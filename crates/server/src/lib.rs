//! The node's HTTPS server.
