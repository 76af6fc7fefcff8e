//! Choosing a transport and a protocol version from an upgrade request.

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{
        CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
    },
};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

/// A protocol's name, and the version of the channel protocol that it stands for.
type Protocol = (&'static str, u8);

/// The base64 forms come last, because only WebSocket has them.
const COMMAND: &[Protocol] = &[
    ("v5.channel.k8s.io", 5),
    ("v4.channel.k8s.io", 4),
    ("v3.channel.k8s.io", 3),
    ("v2.channel.k8s.io", 2),
    ("channel.k8s.io", 1),
    ("v4.base64.channel.k8s.io", 4),
    ("base64.channel.k8s.io", 1),
];
const SPDY_COMMAND: &[Protocol] = COMMAND.split_at(5).0;
const SPDY_FORWARD: &[Protocol] = &[("portforward.k8s.io", 1)];
const WEBSOCKET_FORWARD: &[Protocol] = &[("v4.channel.k8s.io", 4), ("v4.base64.channel.k8s.io", 4)];

/// What a connection is upgraded for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Exec or attach.
    Command,
    /// Port-forward.
    PortForward,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transport {
    Spdy,
    WebSocket { base64: bool },
}

/// Why a request cannot be upgraded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// It asks for neither SPDY/3.1 nor WebSocket.
    #[error("unable to upgrade: the request asks for neither SPDY/3.1 nor WebSocket")]
    NoUpgrade,
    /// It lacks this header.
    #[error("unable to upgrade: {0} is required")]
    Missing(&'static str),
    /// It offers no protocol that is spoken here.
    #[error("unable to upgrade: unable to negotiate protocol: server accepts {0}")]
    NoCommonProtocol(String),
}

impl HandshakeError {
    /// The status to answer with.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::NoUpgrade | Self::Missing(_) => StatusCode::BAD_REQUEST,
            Self::NoCommonProtocol(_) => StatusCode::FORBIDDEN,
        }
    }
}

/// What client and server will speak once the connection is upgraded.
#[derive(Debug, Clone)]
pub struct Handshake {
    pub(crate) transport: Transport,
    pub(crate) version: u8,
    answer: HeaderMap,
}

impl Handshake {
    /// Picks the first of the client's protocols that is spoken here.
    pub fn negotiate(request: &HeaderMap, purpose: Purpose) -> Result<Self, HandshakeError> {
        if !is_upgrade(request) {
            Err(HandshakeError::NoUpgrade)
        } else if has_token(request, &UPGRADE, "websocket") {
            Self::websocket(request, if purpose == Purpose::Command { COMMAND } else { WEBSOCKET_FORWARD })
        } else if has_token(request, &UPGRADE, "SPDY/3.1") {
            Self::spdy(request, if purpose == Purpose::Command { SPDY_COMMAND } else { SPDY_FORWARD })
        } else {
            Err(HandshakeError::NoUpgrade)
        }
    }

    /// The headers of the `101 Switching Protocols` answer.
    pub fn answer(&self) -> &HeaderMap {
        &self.answer
    }

    /// Whether a port-forward's ports must be named in the request. A SPDY client names one with each connection.
    pub fn needs_ports(&self) -> bool {
        self.transport != Transport::Spdy
    }

    fn spdy(request: &HeaderMap, spoken: &[Protocol]) -> Result<Self, HandshakeError> {
        let (name, version) =
            choose(request, &SPDY_PROTOCOL, spoken)?.ok_or(HandshakeError::Missing("X-Stream-Protocol-Version"))?;
        let mut answer = upgrade_to("SPDY/3.1");
        answer.insert(SPDY_PROTOCOL, HeaderValue::from_static(name));
        Ok(Self { transport: Transport::Spdy, version, answer })
    }

    fn websocket(request: &HeaderMap, spoken: &[Protocol]) -> Result<Self, HandshakeError> {
        if !has_token(request, &SEC_WEBSOCKET_VERSION, "13") {
            return Err(HandshakeError::Missing("Sec-WebSocket-Version: 13"));
        }
        let accept = request.get(SEC_WEBSOCKET_KEY).and_then(|key| derive_accept_key(key.as_bytes()).try_into().ok());
        let mut answer = upgrade_to("websocket");
        answer.insert(SEC_WEBSOCKET_ACCEPT, accept.ok_or(HandshakeError::Missing("Sec-WebSocket-Key"))?);
        // A client that names no protocol gets the first version.
        let (name, version) = choose(request, &SEC_WEBSOCKET_PROTOCOL, spoken)?.unwrap_or(("", 1));
        if !name.is_empty() {
            answer.insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
        }
        Ok(Self { transport: Transport::WebSocket { base64: name.contains("base64") }, version, answer })
    }
}

/// Whether a request asks for an upgrade to any protocol.
pub fn is_upgrade(request: &HeaderMap) -> bool {
    has_token(request, &CONNECTION, "upgrade") && request.contains_key(UPGRADE)
}

fn upgrade_to(protocol: &'static str) -> HeaderMap {
    let mut answer = HeaderMap::new();
    answer.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    answer.insert(UPGRADE, HeaderValue::from_static(protocol));
    answer
}

/// Gives `None` if the client offers nothing.
fn choose(request: &HeaderMap, header: &HeaderName, spoken: &[Protocol]) -> Result<Option<Protocol>, HandshakeError> {
    let chosen = tokens(request, header).find_map(|offer| spoken.iter().find(|(name, _)| *name == offer));
    if chosen.is_none() && tokens(request, header).next().is_some() {
        let names: Vec<_> = spoken.iter().map(|(name, _)| *name).collect();
        return Err(HandshakeError::NoCommonProtocol(names.join(", ")));
    }
    Ok(chosen.copied())
}

fn has_token(request: &HeaderMap, header: &HeaderName, wanted: &str) -> bool {
    tokens(request, header).any(|token| token.eq_ignore_ascii_case(wanted))
}

fn tokens<'a>(request: &'a HeaderMap, header: &HeaderName) -> impl Iterator<Item = &'a str> {
    let values = request.get_all(header).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}
