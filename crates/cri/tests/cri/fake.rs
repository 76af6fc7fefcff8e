//! A runtime on a real socket whose answers a test scripts, and a backend on a temporary directory that talks to it.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ferrolet_allocation::Allocation;
use ferrolet_backend::{Listener, NodeBackend, Notifier};
use ferrolet_cri::{CriRuntime, CriSettings, api::*};
use ferrolet_linux::HostSettings;
use ferrolet_storage::{Directories, Owners};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::Message;
use tempfile::TempDir;
use tokio::{net::UnixListener, sync::mpsc};
use tonic::Status;

type Handler = Box<dyn FnMut(Bytes) -> Result<Vec<u8>, Status> + Send>;

#[derive(Default)]
struct Script {
    handlers: HashMap<&'static str, Handler>,
    calls: Vec<(String, Bytes)>,
}

pub struct Node {
    pub runtime: CriRuntime,
    /// The one container that the runtime lists, if any.
    pub container: Arc<Mutex<Option<ContainerStatus>>>,
    script: Arc<Mutex<Script>>,
    news: mpsc::UnboundedReceiver<String>,
    directory: TempDir,
}

impl Node {
    pub fn up() -> Self {
        let node = Self::down(Duration::from_secs(60));
        node.listen();
        node
    }

    /// Nothing listens on the socket yet.
    pub fn down(request_timeout: Duration) -> Self {
        Self::allocating(request_timeout, |root| Allocation::plain(root).unwrap())
    }

    /// As [`Self::down`], with the allocation that `open` makes in the agent's directory.
    pub fn allocating(request_timeout: Duration, open: fn(&Path) -> Arc<Allocation>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        fs::create_dir(path("cgroup")).unwrap();
        fs::write(path("cgroup/cgroup.controllers"), "cpu memory").unwrap();
        fs::write(path("cgroup/memory.stat"), "anon 1\nfile 1\ninactive_file 0\n").unwrap();
        let mut host = HostSettings { root_dir: path("root"), cgroup_mount: path("cgroup"), ..HostSettings::default() };
        (host.dns.resolv_conf, host.dns.cluster_servers) = (None, vec![[10, 96, 0, 10].into()]);
        let settings = CriSettings {
            endpoint: format!("unix://{}", path("socket").display()),
            image_endpoint: None,
            request_timeout,
            pod_logs_dir: path("pods"),
            container_logs_dir: path("links"),
            host,
            ..CriSettings::default()
        };
        let runtime =
            CriRuntime::new(settings, Arc::new(Directories::new(path("root"), Owners::Agent)), open(&path("root")))
                .unwrap();
        let (sender, news) = mpsc::unbounded_channel();
        runtime.connect(Notifier::new(Arc::new(News(sender))));
        let node = Self { runtime, container: Arc::default(), script: Arc::default(), news, directory };
        node.script_defaults();
        node
    }

    fn script_defaults(&self) {
        self.on(|_: VersionRequest| Ok(VersionResponse { runtime_name: "fake".into(), runtime_version: "1".into() }));
        self.on(|_: StatusRequest| Ok(conditions(true)));
        self.on(|_: ImageFsInfoRequest| Ok(ImageFsInfoResponse::default()));
        self.on(|_: ListImagesRequest| Ok(ListImagesResponse::default()));
        self.on(|_: ListPodSandboxRequest| Ok(ListPodSandboxResponse::default()));
        self.on(|_: RunPodSandboxRequest| Ok(Empty {}));
        self.on(|_: CreateContainerRequest| Ok(CreateContainerResponse { container_id: "id".into() }));
        self.on(|_: StartContainerRequest| Ok(Empty {}));
        self.on(|_: RemoveContainerRequest| Ok(Empty {}));
        let container = self.container.clone();
        self.on(move |_: ListContainersRequest| {
            let listed = |ContainerStatus { id, state, labels, metadata, .. }| Container {
                id,
                metadata,
                state,
                labels,
                pod_sandbox_id: "box".into(),
                ..Container::default()
            };
            Ok(ListContainersResponse { containers: container.lock().clone().map(listed).into_iter().collect() })
        });
        self.report_pid(0);
    }

    pub fn report_pid(&self, pid: u32) {
        let container = self.container.clone();
        self.on(move |_: ContainerStatusRequest| {
            let status = container.lock().clone().ok_or_else(|| Status::not_found("gone"))?;
            Ok(ContainerStatusResponse {
                status: Some(status),
                info: [("info".into(), format!(r#"{{"pid":{pid}}}"#))].into(),
            })
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn on<C: Call + Default>(&self, mut answer: impl FnMut(C) -> Result<C::Answer, Status> + Send + 'static) {
        let handler = move |request| answer(C::decode(request).unwrap()).map(|answer| answer.encode_to_vec());
        self.script.lock().handlers.insert(C::PATH, Box::new(handler));
    }

    /// The requests of one kind so far.
    pub fn sent<C: Call + Default>(&self) -> Vec<C> {
        let calls = &self.script.lock().calls;
        calls.iter().filter(|(path, _)| path == C::PATH).map(|(_, body)| C::decode(body.clone()).unwrap()).collect()
    }

    pub fn call_count(&self) -> usize {
        self.script.lock().calls.len()
    }

    /// Waits until the backend reports this pod's UID, or `all`, or `node`.
    pub async fn hears(&mut self, expected: &str) {
        let wait = async { while self.news.recv().await.unwrap() != expected {} };
        tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
    }

    /// Whether the backend has reported this since it was last asked.
    pub fn has_heard(&mut self, expected: &str) -> bool {
        std::iter::from_fn(|| self.news.try_recv().ok()).filter(|news| news == expected).count() > 0
    }

    pub fn listen(&self) {
        let (listener, script) = (UnixListener::bind(self.path("socket")).unwrap(), self.script.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let script = script.clone();
                let service = service_fn(move |request| serve(script.clone(), request));
                tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service));
            }
        });
    }
}

pub fn conditions(network_ready: bool) -> StatusResponse {
    let condition = |(name, status): (&str, bool)| RuntimeCondition {
        r#type: name.into(),
        status,
        reason: "r".into(),
        message: "m".into(),
    };
    let conditions = [("RuntimeReady", true), ("NetworkReady", network_ready)].map(condition).into();
    StatusResponse { status: Some(RuntimeStatus { conditions }), ..StatusResponse::default() }
}

async fn serve(
    script: Arc<Mutex<Script>>,
    request: Request<Incoming>,
) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let path = request.uri().path().to_owned();
    let message = request.collect().await?.to_bytes().slice(5..);
    let mut script = script.lock();
    script.calls.push((path.clone(), message.clone()));
    let answer =
        script.handlers.get_mut(&*path).map_or_else(|| Err(Status::unimplemented("")), |handler| handler(message));
    let (frame, status) = match answer {
        Ok(body) => ([&[0][..], &u32::try_from(body.len()).unwrap().to_be_bytes(), &body].concat(), Status::ok("")),
        Err(status) => (Vec::new(), status),
    };
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).unwrap();
    let body = Full::from(frame).with_trailers(std::future::ready(Some(Ok(trailers)))).boxed();
    Ok(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
}

struct News(mpsc::UnboundedSender<String>);

impl Listener for News {
    fn pod_changed(&self, uid: &str) {
        self.0.send(uid.into()).ok();
    }

    fn all_pods_changed(&self) {
        self.pod_changed("all");
    }

    fn node_changed(&self) {
        self.pod_changed("node");
    }

    fn warn(&self, _uid: &str, reason: &str, _message: String) {
        self.pod_changed(reason);
    }
}
