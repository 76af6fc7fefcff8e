//! `/exec`, `/attach`, `/portForward` and `/run`.

use ferrolet_backend::{Error, Relay, Result, RunOutcome, Stdio, StreamChoice};
use ferrolet_formats::go_quote;
use ferrolet_stream::{Command, Handshake, Purpose, forward_ports};
use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};

use super::{Request, Routes, request::Query};
use crate::reply::{Answer, Reply, TEXT};

/// Two channels for each port must fit in a byte, in the base64 protocols behind the digit zero.
const MAX_PORTS: usize = 40;

impl Routes {
    pub(super) async fn exec(&self, pod: &[&str], container: &str, request: Request) -> Answer {
        let choice = choice(&request.query)?;
        let target = self.running_container(pod, container)?;
        let command: Vec<_> = request.query.all("command").map(String::from).collect();
        if command.is_empty() {
            return Err(Reply::bad_request("you must specify a command"));
        }
        if self.relays_streams {
            return self.relay(Relay::Exec(&target, &command, choice), request).await;
        }
        let backend = self.backend.clone();
        serve_command(&request, choice, |stdio| async move { backend.exec(&target, &command, stdio).await }.boxed())
    }

    pub(super) async fn attach(&self, pod: &[&str], container: &str, request: Request) -> Answer {
        let choice = choice(&request.query)?;
        let target = self.running_container(pod, container)?;
        if self.relays_streams {
            return self.relay(Relay::Attach(&target, choice), request).await;
        }
        let backend = self.backend.clone();
        serve_command(&request, choice, |stdio| async move { backend.attach(&target, stdio).await.map(|()| 0) }.boxed())
    }

    pub(super) async fn port_forward(&self, pod: &[&str], request: Request) -> Answer {
        let ports = ports(&request.query)?;
        let pod = self.pod(pod)?;
        if self.relays_streams {
            return self.relay(Relay::PortForward(&pod, &ports), request).await;
        }
        let handshake = negotiate(&request, Purpose::PortForward)?;
        if handshake.needs_ports() && ports.is_empty() {
            return Err(Reply::bad_request(r#"query parameter "port" is required"#));
        }
        // Nothing listens on port 0, so asking for it shows only whether the backend forwards at all.
        if let Some(Err(Error::Unsupported)) = self.backend.port_forward(&pod, 0).now_or_never() {
            return Err(Error::Unsupported.into());
        }
        let (backend, headers) = (self.backend.clone(), handshake.answer().clone());
        let session =
            move |client| async move { forward_ports(&handshake, client, backend, pod, &ports).await }.boxed();
        Ok(Reply::upgrade(headers, Box::new(session)))
    }

    pub(super) async fn run(&self, pod: &[&str], container: &str, request: Request) -> Answer {
        let target = self.running_container(pod, container)?;
        let line = request.query.get("cmd").filter(|line| !line.is_empty());
        let line = line.ok_or_else(|| Reply::bad_request(r#"parameter "cmd" is required"#))?;
        let command: Vec<_> = line.split(' ').map(String::from).collect();
        match self.directory.run(&target, &command).await? {
            RunOutcome::Exited { code: 0, output } => Ok(Reply::whole(TEXT, output)),
            RunOutcome::Exited { code, output } => Err(Reply::internal(format!(
                "command '{line}' exited with {code}: {}",
                String::from_utf8_lossy(&output)
            ))),
            RunOutcome::TimedOut => Err(Reply::internal(format!("command '{line}' timed out"))),
        }
    }
}

fn serve_command(
    request: &Request,
    choice: StreamChoice,
    start: impl FnOnce(Stdio) -> BoxFuture<'static, Result<i32>>,
) -> Answer {
    let handshake = negotiate(request, Purpose::Command)?;
    let (command, stdio) = Command::new(&handshake, choice);
    let mut work = start(stdio);
    // A backend that lacks the ability says so at once, while a status can still be sent.
    let work = match (&mut work).now_or_never() {
        Some(Err(Error::Unsupported)) => return Err(Error::Unsupported.into()),
        Some(outcome) => ready(outcome).boxed(),
        None => work,
    };
    Ok(Reply::upgrade(handshake.answer().clone(), Box::new(|client| command.serve(client, work).boxed())))
}

fn negotiate(request: &Request, purpose: Purpose) -> Answer<Handshake> {
    Handshake::negotiate(&request.head.headers, purpose)
        .map_err(|error| Reply::error(error.status(), error.to_string()))
}

fn choice(query: &Query) -> Answer<StreamChoice> {
    let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|name| query.get(name) == Some("1"));
    // A terminal has one output.
    let stderr = stderr && !tty;
    if !(stdin || stdout || stderr) {
        return Err(Reply::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    Ok(StreamChoice { stdin, stdout, stderr, tty })
}

fn ports(query: &Query) -> Answer<Vec<u16>> {
    let port = |text: &str| {
        let port = text.parse().ok().filter(|port| *port != 0);
        port.ok_or_else(|| Reply::bad_request(format!("port {} must be a number from 1 to 65535", go_quote(text))))
    };
    let ports: Vec<_> = query.all("port").flat_map(|list| list.split(',')).map(port).collect::<Answer<_>>()?;
    if ports.len() > MAX_PORTS {
        return Err(Reply::bad_request(format!("at most {MAX_PORTS} ports can be named")));
    }
    Ok(ports)
}
