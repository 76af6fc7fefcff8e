//! Whether the runtime works, and noticing at once when it does again.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{Error, Notifier, Result};
use tokio::time::Instant;

use crate::{api::StatusRequest, client::Client, exits::pause_since};

/// Less than the node waits for a ping, so that a hang is noticed here and its end is looked for.
pub const PATIENCE: Duration = Duration::from_secs(8);
const SETTLING: Duration = Duration::from_millis(50);

/// Why pods cannot get a network, if they cannot. A runtime that cannot run containers is an error.
pub async fn network_problem(client: &Client) -> Result<Option<String>> {
    let answer = client.call_within(StatusRequest {}, PATIENCE).await?;
    let conditions = answer.status.unwrap_or_default().conditions;
    let problem = |name: &str| {
        let condition = conditions.iter().find(|condition| condition.r#type == name).cloned().unwrap_or_default();
        let text = format!("{name}=false reason:{} message:{}", condition.reason, condition.message);
        (!condition.status).then_some(text).inspect(|_| client.trouble.notify_one())
    };
    match problem("RuntimeReady") {
        Some(problem) => Err(Error::Unavailable(problem)),
        None => Ok(problem("NetworkReady")),
    }
}

/// Sleeps while all is well. After a sign of trouble it looks until all is well again, and reports each change.
pub async fn monitor(client: Arc<Client>, notifier: Notifier) {
    #[derive(Clone, Copy, PartialEq, PartialOrd)]
    enum State {
        Down,
        NoNetwork,
        Well,
    }
    loop {
        client.trouble.notified().await;
        let (mut last, start) = (None, Instant::now());
        while last != Some(State::Well) {
            let state = match network_problem(&client).await {
                Err(_) => State::Down,
                Ok(Some(_)) => State::NoNetwork,
                Ok(None) => State::Well,
            };
            // Even a runtime that is well at the first look may have been published as down.
            if last != Some(state) {
                notifier.node_changed();
            }
            if last.is_some_and(|last| state > last) {
                notifier.all_pods_changed();
            }
            last = Some(state);
            match client.engine() {
                Some(engine) if state == State::NoNetwork => engine.network_changed().await,
                _ => drop(tokio::join!(pause_since(start), tokio::time::sleep(SETTLING))),
            }
        }
    }
}
