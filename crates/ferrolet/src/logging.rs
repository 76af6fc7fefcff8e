//! The agent's own log, on standard error.

use ferrolet_config::LogFormat;
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Starts logging. `verbosity` is the kubelet's `-v`, where 4 means debugging.
pub fn start(format: LogFormat, verbosity: u32) {
    let own = match verbosity {
        0..4 => Level::INFO,
        4..6 => Level::DEBUG,
        _ => Level::TRACE,
    };
    // Libraries print headers and bodies at their finer levels, and those hold tokens.
    let registry =
        tracing_subscriber::registry().with(Targets::new().with_default(Level::WARN).with_target("ferrolet", own));
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}
