//! Handing an upgrade request to the backend's own streaming server.

use std::{error::Error, future::pending, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{Duplex, Relay, error_chain};
use ferrolet_stream::{is_upgrade, splice};
use http::{
    HeaderName, StatusCode, Uri,
    header::{CONNECTION, HOST, ORIGIN, UPGRADE, USER_AGENT},
    request::Parts,
};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{net::TcpStream, time::timeout};

use super::{Request, Routes, request::read_body};
use crate::reply::{Answer, JSON, Reply, TEXT, status_of};

const UPGRADE_TIMEOUT: Duration = Duration::from_secs(30);

impl Routes {
    pub(super) async fn relay(&self, wanted: Relay<'_>, request: Request) -> Answer {
        if !is_upgrade(&request.head.headers) {
            return Err(Reply::bad_request("Upgrade request required"));
        }
        let url = self.backend.relay(wanted).await.map_err(|error| failure(status_of(&error), &error.to_string()))?;
        let upgraded = timeout(UPGRADE_TIMEOUT, upgrade(&url, &request.head)).await;
        upgraded.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            // The URL's path is a credential, so only its host is shown.
            let server = url.authority().map_or("", |authority| authority.as_str());
            let message = format!("cannot reach the runtime's streaming server {server}: {}", error_chain(&*error));
            failure(StatusCode::BAD_GATEWAY, &message)
        })
    }
}

/// client-go reads a refused upgrade's body as a `Status` in YAML if it can, so it would show nothing of a plain
/// `what: why`.
fn failure(status: StatusCode, message: &str) -> Reply {
    let code = status.as_u16();
    let body = json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code });
    Reply::whole(JSON, body.to_string()).status(status)
}

async fn upgrade(url: &Uri, client: &Parts) -> Result<Reply, Box<dyn Error + Send + Sync>> {
    let (Some(authority), None | Some("http")) = (url.authority(), url.scheme_str()) else {
        return Err("its URL is not a plain HTTP one".into());
    };
    let socket = TcpStream::connect((authority.host().trim_matches(['[', ']']), url.port_u16().unwrap_or(80))).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;

    let mut request = http::Request::builder()
        .method(&client.method)
        .uri(url.path_and_query().map_or("/", |path| path.as_str()))
        .header(HOST, authority.as_str());
    for (name, value) in client.headers.iter().filter(|(name, _)| is_passed_on(name)) {
        request = request.header(name, value);
    }
    let request = request.body(Empty::<Bytes>::new())?;
    let exchange = async {
        let mut response = sender.send_request(request).await?;
        let status = response.status();
        if status != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Reply::whole(TEXT, read_body(response.into_body()).await.unwrap_or_default()).status(status));
        }
        let server: Box<dyn Duplex> = Box::new(TokioIo::new(hyper::upgrade::on(&mut response).await?));
        Ok(Reply::upgrade(response.into_parts().0.headers, Box::new(|client| Box::pin(splice(client, server)))))
    };
    tokio::select! {
        reply = exchange => reply,
        // The connection's end, good or bad, shows in the exchange.
        never = async { drop(connection.with_upgrades().await); pending().await } => never,
    }
}

/// Only what the upgrade needs is passed on, and so never the client's credentials.
fn is_passed_on(name: &HeaderName) -> bool {
    [CONNECTION, UPGRADE, ORIGIN, USER_AGENT].contains(name)
        || name == "x-stream-protocol-version"
        || name.as_str().starts_with("sec-websocket-")
}
