//! gRPC on Unix sockets: a [`Socket`] makes calls, and a [`Router`] answers them.
//!
//! Messages are encoded at the edge, so all protocols share one copy of the machinery. A protocol is its generated
//! messages and a [`calls!`] table.

mod authority;
mod client;
mod server;
#[cfg(test)]
mod tests;

pub use client::{Answers, CallError, Socket, exchange};
pub use server::Router;
pub use tonic::{Code, Status};

const LARGEST_MESSAGE: usize = 16 << 20;

/// A request, which knows its method and the type of its answer.
pub trait Call: prost::Message {
    /// The method's path.
    const PATH: &'static str;
    /// What the server answers, or each message of its stream.
    type Answer: prost::Message + Default;
}

/// Implements [`Call`] for each request of `"package.Service" { Method(Request) -> Answer; }`.
#[macro_export]
macro_rules! calls {
    ($($service:literal { $($method:ident($request:ty) -> $answer:ty;)* })*) => {$($(
        impl $crate::Call for $request {
            const PATH: &'static str = concat!("/", $service, "/", stringify!($method));
            type Answer = $answer;
        }
    )*)*};
}
