//! The backend for container runtimes that speak CRI.
