//! Both ends of the socket through which root asks the agent on its own machine, with or without an API server.
//!
//! The question is `NAMESPACE/NAME`. The answer is three lines: the version, the account and the pod, or only the first
//! if the agent has no such pod. Each side ends its part by closing.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use ferrolet_api::decode_pod;
use ferrolet_backend::api::Pod;
use ferrolet_rules::timeline::{Account, VERSION};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use crate::{Error, Evidence, Source};

/// The socket's name in the node's root directory.
const SOCKET: &str = "explain.sock";
/// Above the longest namespace and name together.
const LONGEST_QUESTION: u64 = 1024;
/// How long an agent, which answers one caller at a time, waits for each.
const CALLER_TIME: Duration = Duration::from_secs(2);
const AGENT_TIME: Duration = Duration::from_secs(10);
/// The usual cause of a failed accept is a lack of file descriptors, which trying again at once does not cure.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

/// Finds a pod by its namespace and name.
pub type Lookup = Box<dyn Fn(&str, &str) -> Option<(Arc<Pod>, Account)> + Send + Sync>;

/// Takes the socket in `root_dir` over from any earlier agent. The future answers this process's own user, for ever.
pub fn serve(root_dir: &Path, lookup: Lookup) -> Result<impl Future<Output = ()> + use<>, Error> {
    let path = root_dir.join(SOCKET);
    let listener = listen(&path).map_err(|source| Error::Socket { path, source })?;
    Ok(async move {
        loop {
            let outcome = match listener.accept().await {
                Ok((caller, _)) => within(CALLER_TIME, Box::pin(answer(caller, &lookup))).await,
                Err(error) => {
                    sleep(ACCEPT_PAUSE).await;
                    Err(error)
                }
            };
            if let Err(error) = outcome {
                tracing::warn!(%error, "cannot answer `ferrolet explain`");
            }
        }
    })
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn answer(mut caller: UnixStream, lookup: &Lookup) -> io::Result<()> {
    // The socket's mode is set only after it exists.
    if caller.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let mut question = String::new();
    (&mut caller).take(LONGEST_QUESTION).read_to_string(&mut question).await?;
    let mut lines = vec![VERSION.to_string().into_bytes()];
    if let Some((pod, account)) = question.split_once('/').and_then(|(namespace, name)| lookup(namespace, name)) {
        lines.extend([serde_json::to_vec(&account)?, serde_json::to_vec(&*pod)?]);
    }
    caller.write_all(&lines.join(&b'\n')).await
}

/// Asks the agent whose root directory this is. There is no evidence if none runs there, or if it has no such pod.
pub async fn ask(root_dir: &Path, namespace: &str, name: &str) -> Result<Option<Evidence>, Error> {
    let path = root_dir.join(SOCKET);
    match within(AGENT_TIME, call(&path, format!("{namespace}/{name}"))).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        outcome => outcome.map_err(|source| Error::Socket { path, source }),
    }
}

async fn call(path: &Path, question: String) -> io::Result<Option<Evidence>> {
    let (mut agent, mut answer) = (UnixStream::connect(path).await?, Vec::new());
    agent.write_all(question.as_bytes()).await?;
    agent.shutdown().await?;
    agent.read_to_end(&mut answer).await?;
    let mut lines = answer.split(|byte| *byte == b'\n');
    if lines.next() != Some(VERSION.to_string().as_bytes()) {
        return Err(io::Error::other("the agent's answer is empty, or for another version of this program"));
    }
    let Some((account, pod)) = lines.next().zip(lines.next()) else {
        return Ok(None);
    };
    let (account, pod) = (serde_json::from_slice(account)?, decode_pod(pod)?.pod);
    Ok(Some(Evidence { source: Source::Agent, pod, account, gaps: Vec::new() }))
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await?
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{evidence, remark};

    #[tokio::test]
    async fn an_agent_tells_of_its_own_pods_only() {
        let root = tempfile::tempdir().unwrap();
        assert!(ask(root.path(), "shop", "web").await.unwrap().is_none());
        let known = evidence(json!({}), vec![remark("FailedMount", None, "two\nlines")], None);
        let held = (Arc::new(known.pod.clone()), known.account.clone());
        drop(serve(root.path(), Box::new(|_, _| None)).unwrap());
        assert!(ask(root.path(), "shop", "web").await.unwrap().is_none(), "a dead agent's socket");

        let lookup = move |namespace: &str, name: &str| ((namespace, name) == ("shop", "web")).then(|| held.clone());
        tokio::spawn(serve(root.path(), Box::new(lookup)).unwrap());
        assert_eq!(fs::metadata(root.path().join(SOCKET)).unwrap().permissions().mode() & 0o777, 0o600);
        let told = ask(root.path(), "shop", "web").await.unwrap().unwrap();
        assert_eq!((told.pod, told.account), (known.pod, known.account));
        assert!(ask(root.path(), "default", "web").await.unwrap().is_none());
    }
}
