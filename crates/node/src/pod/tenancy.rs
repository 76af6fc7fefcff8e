//! An admitted pod's dealings with its node, whichever level of backend drives it: the latest wish comes in as a pod
//! with granted resources and perhaps a request to stop, and a status goes out.

use std::sync::Arc;

use ferrolet_api::Subject;
use ferrolet_backend::{
    Feature, PodExt,
    api::{Pod, PodStatus},
};
use ferrolet_heartbeat::NodeView;
use ferrolet_rules::{
    admission::{Charge, check_support},
    resize::{Pending, is_resized, keep_allocation, recall_allocation},
    resources::amounts,
    status::{PodView, RESIZE_IN_PROGRESS, Surroundings, container_statuses, has_condition, is_terminal, own_part},
    stop::{Failure, Stop, time_to_deadline},
    time::Now,
};
use tokio::{sync::watch, time::Instant};

use crate::{
    Backend,
    clock::sleep_until,
    pods::{PodCell, Published, Report, Wish},
    shared::Shared,
};

pub(crate) struct Tenancy {
    pub shared: Arc<Shared>,
    pub cell: Arc<PodCell>,
    /// The pod with the resources that it was granted.
    pub pod: watch::Sender<Arc<Pod>>,
    /// The node, as of the last [`refresh`](Self::refresh).
    pub node: Arc<NodeView>,
    wish: Wish,
    wishes: watch::Receiver<Wish>,
    nodes: watch::Receiver<Option<Arc<NodeView>>>,
    room: watch::Receiver<()>,
    resize_pending: Option<Pending>,
    /// The status that the next one follows.
    previous: Arc<PodStatus>,
    /// Whether the published status has been seen. A static pod's comes late, with its mirror.
    informed: bool,
    /// When this agent took the pod on.
    began: Now,
    deadline: Option<Instant>,
    deadline_announced: bool,
}

/// What a pod's driver is to do now.
pub(crate) struct Orders {
    pub pod: Arc<Pod>,
    pub stop: Option<Stop>,
    /// What an earlier agent published for a static pod, the one time that its mirror turns up.
    pub inherited: Option<Arc<PodStatus>>,
}

impl Tenancy {
    pub(super) fn new(shared: Arc<Shared>, cell: Arc<PodCell>) -> Self {
        let wishes = cell.wish.subscribe();
        let wish = wishes.borrow().clone();
        Self {
            pod: watch::Sender::new(recall_allocation(&wish.pod).map_or_else(|| Arc::clone(&wish.pod), Arc::new)),
            node: shared.view(),
            nodes: shared.node.view(),
            room: shared.room.subscribe(),
            resize_pending: None,
            previous: wish
                .published
                .as_ref()
                .filter(|_| !wish.pod.is_static())
                .and_then(|it| it.status.clone())
                .unwrap_or_default(),
            informed: !wish.pod.is_static(),
            began: shared.clock.now(),
            deadline: None,
            deadline_announced: false,
            wish,
            wishes,
            shared,
            cell,
        }
    }

    pub fn granted(&self) -> Arc<Pod> {
        Arc::clone(&self.pod.borrow())
    }

    /// Resolves when [`refresh`](Self::refresh) may have something new.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.wishes.changed() => {}
            Ok(()) = self.nodes.changed() => {}
            _ = self.room.changed(), if self.resize_pending.is_some() => {}
            () = sleep_until(self.deadline) => {}
        }
    }

    /// Takes the latest wish.
    pub fn refresh(&mut self) -> Orders {
        let earlier = std::mem::replace(&mut self.wish, self.wishes.borrow_and_update().clone());
        if let Some(node) = &*self.nodes.borrow_and_update() {
            self.node = Arc::clone(node);
        }
        if earlier.pod.metadata.generation != self.wish.pod.metadata.generation
            && let Err(refusal) = check_support(&self.wish.pod, &self.shared.capabilities().features)
        {
            self.shared.recorder.warning(&Subject::pod(&self.wish.pod), &refusal.reason, refusal.message);
        }
        self.allocate();

        let mut inherited = None;
        if let Some(mirror) = self.wish.published.as_ref().filter(|_| !self.informed) {
            self.informed = true;
            inherited = mirror.status.clone().filter(|status| status.start_time.is_some());
            self.previous = inherited.clone().unwrap_or_else(|| Arc::clone(&self.previous));
        }
        Orders { pod: self.granted(), stop: self.stop(), inherited }
    }

    /// Passes the wished pod on, with the resources that the ledger grants.
    fn allocate(&mut self) {
        let (desired, granted) = (Arc::clone(&self.wish.pod), self.granted());
        self.room.mark_unchanged();
        let was_pending = self.resize_pending.take();
        if Arc::ptr_eq(&desired, &granted) {
            return;
        }
        let charged = self.shared.ledger.lock().holds(desired.uid());
        if charged && is_resized(&desired, &granted) {
            self.resize_pending = self.resize(&desired).err();
        }
        let Some(pending) = &self.resize_pending else {
            self.pod.send_replace(desired);
            return;
        };
        if was_pending.is_none_or(|earlier| earlier.reason != pending.reason) {
            self.shared.recorder.warning(
                &Subject::pod(&desired),
                &format!("Resize{}", pending.reason),
                &pending.message,
            );
        }
        if desired.metadata != granted.metadata {
            self.pod.send_replace(Arc::new(keep_allocation(&desired, &granted)));
        }
    }

    fn resize(&self, desired: &Pod) -> Result<(), Pending> {
        if !self.shared.capabilities().features.contains(&Feature::Resize) {
            return Err(Pending::infeasible("In-place resize is not supported on this node"));
        }
        if let Backend::Containers(runtime) = &self.shared.backend
            && let Some(obstacle) = runtime.resize_obstacle(&self.granted(), desired)
        {
            return Err(Pending::infeasible(obstacle));
        }
        self.shared.ledger.lock().resize(&self.cell.id.uid, Charge::of(desired), &amounts(&self.node.allocatable))?;
        self.shared.room.send_replace(());
        Ok(())
    }

    fn stop(&mut self) -> Option<Stop> {
        let Wish { pod, removed, eviction, .. } = &self.wish;
        let over = pod.metadata.deletion_timestamp.is_some() || pod.status.as_ref().is_some_and(is_terminal);
        let by_source = (*removed || over).then(|| Stop { forget: *removed, ..Stop::of(pod) });

        // The wall clock is read once, so that a step of it moves no deadline.
        let wall = self.began.wall.checked_add(self.began.instant.elapsed()).unwrap_or(self.began.wall);
        let now = Now { wall, instant: Instant::now() };
        let start = self.previous.start_time.as_ref().map_or(now.wall, |start| start.0);
        let left = time_to_deadline(pod, start, now).filter(|_| !is_terminal(&self.previous));
        self.deadline = left.filter(|left| !left.is_zero()).map(|left| now.instant + left);
        let overdue = left.is_some_and(|left| left.is_zero()).then(Failure::deadline_exceeded);
        if let Some(failure) = &overdue
            && !std::mem::replace(&mut self.deadline_announced, true)
        {
            self.shared.recorder.normal(&Subject::pod(pod), &failure.reason, &failure.message);
        }

        let stops = [eviction.as_deref().cloned(), overdue.map(|failure| Stop::failing(pod, failure)), by_source];
        stops.into_iter().flatten().reduce(|mut first, later| {
            first.merge(&later, true);
            first
        })
    }

    /// Notes that the pod has begun to stop, so that a new pod waits for its place instead of being refused.
    pub fn mark_leaving(&self) {
        self.shared.ledger.lock().mark_leaving(&self.cell.id.uid);
        if let Backend::Containers(runtime) = &self.shared.backend {
            runtime.leaving(&self.cell.id);
        }
    }

    /// The published version, if the pod may rest at it: the server has all that there is to say, nothing is due, and
    /// a new task would know all that this one does, which it would not of a crash loop.
    pub fn settled(&self) -> Option<Arc<Published>> {
        let published = self.wish.published.as_ref().filter(|it| it.json.is_some() && !it.deleting)?;
        let ours = &*self.previous;
        let steady =
            ours.phase.as_deref() == Some("Running") && container_statuses(ours).all(|it| it.restart_count == 0);
        let quiet = (steady || is_terminal(ours)) && self.deadline.is_none() && self.resize_pending.is_none();
        (quiet && own_part(published.status.as_ref()?, ours) == *ours).then(|| Arc::clone(published))
    }

    /// Hands the pod's status to its reporter. What an ended pod held is free before anyone can read of its end.
    pub fn publish(&mut self, view: &PodView<'_>, obstacle: Option<&(String, String)>, finished: bool) {
        if view.ended {
            self.shared.release(&self.cell.id.uid);
        }
        let published = self.wish.published.as_ref().and_then(|published| published.status.as_deref());
        let mut status = view.status(Surroundings {
            previous: &self.previous,
            published,
            host_ips: &self.node.ips,
            resize_pending: self.resize_pending.as_ref(),
            now: self.shared.clock.now().wall,
        });
        if let Some((reason, message)) = obstacle.filter(|_| !view.ended) {
            (status.reason, status.message) = (Some(reason.clone()), Some(message.clone()));
        }
        // A static pod that was ended by a shutdown runs again under the same mirror.
        let revived = self.wish.pod.is_static() && view.sandbox_ready;
        if let Some(end) = published.filter(|published| is_terminal(published) && !revived) {
            status = keep_end(end, status, view.ended);
        }
        if has_condition(&self.previous, RESIZE_IN_PROGRESS)
            && !has_condition(&status, RESIZE_IN_PROGRESS)
            && !view.ended
        {
            self.shared.recorder.normal(&Subject::pod(view.pod), "ResizeCompleted", "Pod resize completed");
        }

        self.cell.trace.observe(&self.shared, view, &self.previous, &status);
        if *self.previous != status {
            self.shared.metrics.status_changed(&self.cell, &self.previous, &status, self.shared.clock.now().wall);
            self.previous = Arc::new(status);
        }
        let report = Report { status: Some(Arc::clone(&self.previous)), informed: self.informed, finished };
        self.cell.report.send_if_modified(|current| {
            let key = |report: &Report| (report.status.as_ref().map(Arc::as_ptr), report.informed, report.finished);
            key(&std::mem::replace(current, report.clone())) != key(&report)
        });
    }
}

/// A published end never changes. Only if someone else declared it over running containers are those brought up to date.
fn keep_end(end: &PodStatus, ours: PodStatus, ended: bool) -> PodStatus {
    let shows_running =
        container_statuses(end).any(|each| each.state.as_ref().is_some_and(|state| state.running.is_some()));
    if ended && shows_running {
        PodStatus { phase: end.phase.clone(), reason: end.reason.clone(), message: end.message.clone(), ..ours }
    } else {
        own_part(end, end)
    }
}
