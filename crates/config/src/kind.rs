//! The types that settings have, and how each is written in a file and on the command line.
//!
//! Both spellings come out as one canonical JSON value, so that values compare equal whatever their source.

use std::net::IpAddr;

use ferrolet_formats::{DurationError, GoDuration, Quantity};
use serde_json::{Map, Value, json};

/// The type of a setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Bool,
    /// A whole number within inclusive bounds.
    Int(i64, i64),
    Text,
    OneOf(&'static [&'static str]),
    Path,
    Ip,
    Duration,
    /// A duration that is never zero, because something repeats on it or times out by it.
    Period,
    /// A duration that turns its feature off when negative.
    SignedDuration,
    Quantity,
    /// `a,b` as a flag.
    List,
    /// A map of text, `k=v,k=v` as a flag.
    Pairs,
    /// A map of text, `signal<level,signal<level` as a flag.
    Thresholds,
    /// A map of booleans, `k=true,k=false` as a flag.
    Switches,
    /// A map of lists, `k:v,k:v` as a flag.
    Headers,
    /// A list of taints, `key=value:Effect,key:Effect` as a flag.
    Taints,
    /// A list of memory reservations, `node:resource=amount,resource=amount;node:...` as a flag.
    NodeMemory,
    /// Anything: nothing looks inside.
    Opaque,
}

impl Kind {
    /// Whether drop-ins merge into the value key by key.
    pub(crate) fn is_map(self) -> bool {
        matches!(self, Self::Pairs | Self::Thresholds | Self::Switches | Self::Headers)
    }

    /// What joins the values of a repeated flag, if it adds to its earlier ones.
    pub(crate) fn joiner(self) -> Option<char> {
        if self == Self::NodeMemory { Some(';') } else { (self.is_map() || self == Self::List).then_some(',') }
    }

    /// The value of a setting that has no default.
    pub(crate) fn unset(self) -> Value {
        match self {
            Self::List | Self::Taints | Self::NodeMemory => json!([]),
            _ if self.is_map() => json!({}),
            _ => Value::Null,
        }
    }

    /// Whether a file's value is Go's zero value, which for most fields means "use the default".
    pub(crate) fn is_zero(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Duration | Self::Period | Self::SignedDuration, Value::String(text)) => {
                text.is_empty() || text.parse() == Ok(GoDuration::default())
            }
            (Self::Opaque, Value::Array(items)) => items.is_empty(),
            _ => value == "" || value == 0,
        }
    }

    /// Checks a file's value and makes it canonical. In a map, `null` stays, to remove its key.
    pub(crate) fn read_field(self, value: &Value) -> Result<Value, String> {
        let mismatch = || format!("expected {}, not {}", self.description(), describe(value));
        match (self, value) {
            (Self::Opaque, _) | (Self::Bool, Value::Bool(_)) => Ok(value.clone()),
            (Self::Int(..) | Self::Quantity, Value::Number(number)) => self.read_flag(&number.to_string()),
            (Self::Bool | Self::Int(..), _) => Err(mismatch()),
            (Self::List, Value::Array(items)) if items.iter().all(Value::is_string) => Ok(value.clone()),
            (Self::Taints | Self::NodeMemory, Value::Array(items)) if items.iter().all(Value::is_object) => {
                Ok(value.clone())
            }
            (_, Value::Object(entries)) if self.is_map() => {
                entries.iter().map(|(key, value)| Ok((key.clone(), self.read_entry(key, value)?))).collect()
            }
            (_, Value::String(text)) if self.joiner().is_none() && self != Self::Taints => self.read_flag(text),
            _ => Err(mismatch()),
        }
    }

    fn read_entry(self, key: &str, value: &Value) -> Result<Value, String> {
        match (self, value) {
            (_, Value::Null)
            | (Self::Switches, Value::Bool(_))
            | (Self::Pairs | Self::Thresholds, Value::String(_)) => Ok(value.clone()),
            (Self::Pairs | Self::Thresholds, Value::Number(number)) => Ok(number.to_string().into()),
            (Self::Headers, _) => Self::List.read_field(value).map_err(|cause| format!("{key}: {cause}")),
            (Self::Switches, _) => Err(format!("{key}: expected true or false, not {}", describe(value))),
            _ => Err(format!("{key}: expected text, not {}", describe(value))),
        }
    }

    /// Reads a flag's text to the canonical value.
    pub(crate) fn read_flag(self, text: &str) -> Result<Value, String> {
        let mismatch = || format!("expected {}, not {text:?}", self.description());
        let items = || text.split(',').map(str::trim).filter(|item| !item.is_empty());
        match self {
            Self::Bool => go_bool(text).map(Value::from).ok_or_else(mismatch),
            Self::Int(min, max) => {
                text.parse::<i64>().ok().filter(|n| (min..=max).contains(n)).map(Value::from).ok_or_else(mismatch)
            }
            Self::Text | Self::Path | Self::Opaque if text.is_empty() => Ok(Value::Null),
            Self::Text | Self::Path | Self::Opaque => Ok(text.into()),
            Self::OneOf(choices) if choices.contains(&text) => Self::Text.read_flag(text),
            Self::OneOf(_) => Err(mismatch()),
            Self::Ip => text.parse::<IpAddr>().map(|ip| ip.to_string().into()).map_err(|_| mismatch()),
            Self::Duration | Self::Period | Self::SignedDuration => match text.parse::<GoDuration>() {
                Ok(duration) if self == Self::Period && duration.0.is_zero() => Err(mismatch()),
                Ok(duration) => Ok(duration.to_string().into()),
                Err(DurationError::Negative(_)) if self == Self::SignedDuration => Ok(text.into()),
                Err(error) => Err(error.to_string()),
            },
            Self::Quantity => Quantity::parse(text).map(|q| q.to_string().into()).map_err(|error| error.to_string()),
            Self::List => Ok(items().collect()),
            Self::Taints => items().map(taint).collect::<Option<_>>().ok_or_else(mismatch),
            Self::NodeMemory => text.split_terminator(';').map(node_memory).collect::<Option<_>>().ok_or_else(mismatch),
            Self::Pairs => items().map(|item| pair(item, '=')).collect::<Option<_>>().ok_or_else(mismatch),
            Self::Thresholds => items().map(|item| pair(item, '<')).collect::<Option<_>>().ok_or_else(mismatch),
            Self::Switches => items().map(switch).collect::<Option<_>>().ok_or_else(mismatch),
            // The text may hold a credential, so the message leaves it out.
            Self::Headers => headers(items()).ok_or_else(|| "expected Name:value,Name:value".to_owned()),
        }
    }

    fn description(self) -> String {
        match self {
            Self::Int(min, max) if max >= i32::MAX.into() => format!("a whole number, {min} or more"),
            Self::Int(min, max) => format!("a whole number from {min} to {max}"),
            Self::OneOf(choices) => format!("one of {choices:?}"),
            Self::Bool => "true or false".into(),
            Self::Text | Self::Opaque => "text".into(),
            Self::Path => "a path".into(),
            Self::Ip => "an IP address".into(),
            Self::Duration | Self::SignedDuration => "a duration with a unit, such as 30s".into(),
            Self::Period => "a duration above zero with a unit, such as 30s".into(),
            Self::Quantity => "a quantity, such as 10Mi".into(),
            Self::List => "a list of text".into(),
            Self::Pairs => "a map (as a flag: key=value,key=value)".into(),
            Self::Thresholds => "a map (as a flag: signal<level,signal<level)".into(),
            Self::Switches => "a map (as a flag: Name=true,Name=false)".into(),
            Self::Headers => "a map of lists".into(),
            Self::Taints => "a list of taints (as a flag: key=value:Effect,key:Effect)".into(),
            Self::NodeMemory => "a list of reservations (as a flag: 0:memory=1Gi;1:memory=1Gi)".into(),
        }
    }

    /// What stands for the value in `--help`.
    pub(crate) fn placeholder(self) -> &'static str {
        match self {
            Self::Bool => "[=BOOL]",
            Self::Int(..) => "=NUMBER",
            Self::Text | Self::OneOf(_) | Self::Opaque => "=TEXT",
            Self::Path => "=PATH",
            Self::Ip => "=IP",
            Self::Duration | Self::Period | Self::SignedDuration => "=DURATION",
            Self::Quantity => "=QUANTITY",
            Self::List => "=ITEM,...",
            Self::Pairs => "=KEY=VALUE,...",
            Self::Thresholds => "=SIGNAL<LEVEL,...",
            Self::Switches => "=NAME=BOOL,...",
            Self::Headers => "=NAME:VALUE,...",
            Self::Taints => "=KEY[=VALUE]:EFFECT,...",
            Self::NodeMemory => "=NODE:RESOURCE=AMOUNT,...;...",
        }
    }
}

/// Names a misplaced value without showing any text, which may be a credential.
pub(crate) fn describe(value: &Value) -> String {
    match value {
        Value::String(_) => "text".into(),
        Value::Array(items) => match items.iter().find(|item| !item.is_string()) {
            Some(item) => format!("a list that holds {}", describe(item)),
            None => "a list".into(),
        },
        Value::Object(_) => "a map".into(),
        scalar => scalar.to_string(),
    }
}

/// Go's `strconv.ParseBool`.
pub(crate) fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn pair(item: &str, separator: char) -> Option<(&str, &str)> {
    item.split_once(separator).map(|(key, value)| (key.trim(), value.trim()))
}

fn switch(item: &str) -> Option<(&str, bool)> {
    let (name, value) = pair(item, '=')?;
    Some((name, go_bool(value)?))
}

fn taint(item: &str) -> Option<Value> {
    let (key, effect) = pair(item, ':')?;
    Some(match pair(key, '=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": key, "effect": effect}),
    })
}

fn node_memory(item: &str) -> Option<Value> {
    let (node, limits) = pair(item, ':')?;
    let limits: Value = limits.split(',').map(|limit| pair(limit, '=')).collect::<Option<_>>()?;
    Some(json!({"numaNode": node.parse::<u32>().ok()?, "limits": limits}))
}

fn headers<'a>(items: impl Iterator<Item = &'a str>) -> Option<Value> {
    let mut headers = Map::new();
    for item in items {
        let (name, value) = pair(item, ':')?;
        headers.entry(name).or_insert(json!([])).as_array_mut()?.push(value.into());
    }
    Some(headers.into())
}
