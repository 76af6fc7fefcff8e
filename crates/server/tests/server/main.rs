//! The server over real sockets on loopback, with stand-ins for the API server, the node and the backend.
#![cfg(test)]

mod access;
mod fixture;
mod node;
mod routes;
mod streams;
