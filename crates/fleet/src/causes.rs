//! The causes that a scenario's rule or a pod's annotation can give, and how they are written.

use std::time::Duration;

use ferrolet_backend::ProbeKind;
use ferrolet_formats::{GoDuration, Quantity};
use ferrolet_sim::Verdicts;

const NAMES: &str = "pullTime, pullFailures, startTime, runTime, exitCode, failureRate, stopTime, hookTime, \
                     hookExitCode, startupProbe, livenessProbe, readinessProbe, cpu, memory and logs";
/// Above any machine's, and low enough that a node's pods add up without overflow.
const MAX_MILLICORES: i64 = 10_000_000;
const MAX_MEMORY: i64 = 1 << 50;

/// One setting of a rule, or one annotation.
#[derive(Debug, Clone)]
pub enum Cause {
    PullTime(Spread),
    PullFailures(u32),
    StartTime(Spread),
    RunTime(Spread),
    /// By attempt; the last stands for all later ones.
    ExitCodes(Vec<u8>),
    FailureRate(f64),
    StopTime(Spread),
    HookTime(Spread),
    HookExitCode(u8),
    Probe(ProbeKind, Verdicts),
    Cpu(Spread),
    Memory(Spread),
    Logs(String),
}

/// The least and the most of something, in milliseconds, millicores or bytes.
#[derive(Debug, Clone, Copy)]
pub struct Spread(u64, u64);

pub const FOREVER: u64 = u64::MAX;

impl Spread {
    fn parse(text: &str, one: impl Fn(&str) -> Result<u64, String>) -> Result<Self, String> {
        let (low, high) = text.split_once("..").unwrap_or((text, text));
        let (low, high) = (one(low.trim())?, one(high.trim())?);
        if low > high { Err("the range ends before it begins".to_owned()) } else { Ok(Self(low, high)) }
    }

    fn of_times(text: &str) -> Result<Self, String> {
        match text {
            "forever" => Ok(Self(FOREVER, FOREVER)),
            _ => Self::parse(text, |text| time(text)?.as_millis().try_into().map_err(|_| "too long".to_owned())),
        }
    }

    fn of_amounts(text: &str, unit: fn(Quantity) -> i64, most: i64) -> Result<Self, String> {
        Self::parse(text, |text| {
            let amount = unit(Quantity::parse(text).map_err(|error| error.to_string())?);
            amount.try_into().ok().filter(|_| amount <= most).ok_or_else(|| format!("{text} is negative or too large"))
        })
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a part of a u64 is one too")]
    pub fn pick(self, roll: impl FnOnce() -> f64) -> u64 {
        let Self(low, high) = self;
        if low == high { low } else { low + ((high - low) as f64 * roll()) as u64 }
    }
}

fn time(text: &str) -> Result<Duration, String> {
    text.parse().map(|GoDuration(time)| time).map_err(|error| error.to_string())
}

fn exit_code(text: &str) -> Result<u8, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not an exit code from 0 to 255"))
}

/// Such as `fail,pass@10s`.
fn verdicts(text: &str) -> Result<Verdicts, String> {
    text.split(',').try_fold(Verdicts::default(), |verdicts, step| {
        let (verdict, age) = step.trim().split_once('@').unwrap_or((step.trim(), "0"));
        match verdict {
            "pass" | "fail" => Ok(verdicts.then(time(age)?, verdict == "pass")),
            _ => Err(format!("expected pass or fail, perhaps with a time as in fail@30s, and not {step:?}")),
        }
    })
}

impl Cause {
    pub fn parse(name: &str, text: &str) -> Result<Self, String> {
        Ok(match name {
            "pullTime" => Self::PullTime(Spread::of_times(text)?),
            "pullFailures" if text == "always" => Self::PullFailures(u32::MAX),
            "pullFailures" => Self::PullFailures(text.parse().map_err(|_| "expected a count, or always")?),
            // The core waits for a start to end, even to delete the pod.
            "startTime" if text == "forever" => return Err("a start must end".to_owned()),
            "startTime" => Self::StartTime(Spread::of_times(text)?),
            "runTime" => Self::RunTime(Spread::of_times(text)?),
            "exitCode" => Self::ExitCodes(text.split(',').map(exit_code).collect::<Result<_, _>>()?),
            "failureRate" => Self::FailureRate(
                text.parse().ok().filter(|rate| (0.0..=1.0).contains(rate)).ok_or("expected a number from 0 to 1")?,
            ),
            "stopTime" => Self::StopTime(Spread::of_times(text)?),
            "hookTime" => Self::HookTime(Spread::of_times(text)?),
            "hookExitCode" => Self::HookExitCode(exit_code(text)?),
            "startupProbe" => Self::Probe(ProbeKind::Startup, verdicts(text)?),
            "livenessProbe" => Self::Probe(ProbeKind::Liveness, verdicts(text)?),
            "readinessProbe" => Self::Probe(ProbeKind::Readiness, verdicts(text)?),
            "cpu" => Self::Cpu(Spread::of_amounts(text, Quantity::milli, MAX_MILLICORES)?),
            "memory" => Self::Memory(Spread::of_amounts(text, Quantity::value, MAX_MEMORY)?),
            "logs" => Self::Logs(text.to_owned()),
            _ => return Err(format!("there is no such cause; there are {NAMES}")),
        })
    }

    /// Such a cause reaches an init container or a sidecar only if it names it.
    pub fn is_about_the_end(&self) -> bool {
        matches!(self, Self::RunTime(_) | Self::ExitCodes(_) | Self::FailureRate(_))
    }
}
