//! Hearing of a shutdown from logind, and holding it back.

use std::time::Duration;

use zbus::{OwnedFd, Variant};

use crate::bus::{Bus, Error, MANAGER, Object, Signals, attempt, failure};

const LOGIND: Object = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const SIGHUP: i32 = 1;

/// A connection to logind that collects its notices.
#[derive(Debug)]
pub struct Logind {
    bus: Bus,
    notices: Signals,
}

/// While this lives a shutdown waits, for at most [`Logind::longest_delay`].
#[derive(Debug)]
pub struct ShutdownDelay {
    _lock: OwnedFd,
}

impl Logind {
    /// Connects, and starts to listen.
    pub async fn connect() -> Result<Self, Error> {
        let bus = Bus::default();
        let notices = attempt("listen to logind".into(), bus.listen(LOGIND, "PrepareForShutdown", None)).await?;
        Ok(Self { bus, notices })
    }

    /// Waits for the next notice: true when a shutdown begins, false when it is called off.
    pub async fn notice(&mut self) -> Result<bool, Error> {
        let signal = self.notices.next().await;
        signal.and_then(|signal| signal.body().deserialize()).map_err(failure("listen to logind".into()))
    }

    /// Takes a delay lock, which `systemd-inhibit --list` shows with `who` and `why`.
    pub async fn delay_shutdown(&self, who: &str, why: &str) -> Result<ShutdownDelay, Error> {
        let inhibit = async {
            let reply = self.bus.call(LOGIND, "Inhibit", &("shutdown", who, why, "delay")).await?;
            Ok(ShutdownDelay { _lock: reply.body().deserialize()? })
        };
        attempt("take logind's shutdown lock".into(), inhibit).await
    }

    /// `InhibitDelayMaxSec`, as it is in force.
    pub async fn longest_delay(&self) -> Result<Duration, Error> {
        let read = async {
            let properties = Object { interface: "org.freedesktop.DBus.Properties", ..LOGIND };
            let body = self.bus.call(properties, "Get", &(LOGIND.interface, "InhibitDelayMaxUSec")).await?.body();
            match body.deserialize()? {
                Variant::U64(micros) => Ok(Duration::from_micros(micros)),
                _ => Err(zbus::Error::IncorrectType),
            }
        };
        attempt("read logind's InhibitDelayMaxSec".into(), read).await
    }

    /// Asks logind to read its configuration again, which it does a moment later.
    pub async fn reload(&self) -> Result<(), Error> {
        let signal = self.bus.call(MANAGER, "KillUnit", &("systemd-logind.service", "all", SIGHUP));
        attempt("reload logind".into(), signal).await.map(drop)
    }
}
