//! The server side of Kubernetes' exec, attach and port-forward protocols, over SPDY/3.1 and WebSocket.
//!
//! A [`Handshake`] reads an upgrade request and gives the headers of the answer. The upgraded connection then goes to a
//! [`Command`] or to [`forward_ports`]. Both transports are reduced to one vocabulary of numbered streams (`wire`), so
//! each kind of session is written once. [`splice`] is for a backend that speaks the protocols itself.
//!
//! Neither transport has flow control for a single stream: Kubernetes' SPDY library ignores windows. So every buffer
//! here is bounded, and a full one stops the reading of the connection. Dropping a session ends all that it started.

mod command;
mod copy;
mod forward;
mod handshake;
mod spdy;
mod status;
mod terminal;
#[cfg(test)]
mod tests;
mod websocket;
mod wire;

pub use command::Command;
pub use copy::splice;
pub use forward::forward_ports;
pub use handshake::{Handshake, HandshakeError, Purpose, is_upgrade};
